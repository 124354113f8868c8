import json
import math

import pytest

from runward._agent.printed import OutputReader
from runward._model.spec import Printout


def reports(text, metric="val_loss", *, pattern=None, piece=None):
    reader, data = OutputReader(Printout((metric,), pattern)), text.encode()
    piece = piece or len(data)
    found = [
        x for at in range(0, len(data), piece) for x in reader.feed(False, data[at : at + piece])
    ]
    kept = []
    for values, is_correction in found + reader.finish():
        kept[len(kept) - is_correction :] = [values]
    return kept


def values(text, metric="val_loss", **options):
    whole = [report[metric] for report in reports(text, metric, **options)]
    assert repr(whole) == repr(
        [report[metric] for report in reports(text, metric, **options, piece=1)]
    )
    return whole


def bar(done, total, label="", postfix=""):
    gauge = f"{100 * done // total:3}%|{'█' * done:10}| {done}/{total}"
    return f"\r{label}{gauge} [00:01<00:02, 9.5it/s{postfix}]"


@pytest.mark.parametrize(
    "line",
    [
        "val_loss=0.25",
        "val_loss: 0.25",
        "val_loss 0.25",
        "val_loss = 2.5e-1",
        "val_loss:.25\r",
        "epoch 3 | loss 0.9 | val_loss 0.25 | 12s",
        "[2025-01-02 10:11:12,345][__main__][INFO] - val_loss=0.25, lr=0.1",
        "\x1b[32mINFO\x1b[0m \x1b[1mval_loss\x1b[0m: \x1b[36m0.25\x1b[0m",
        '{"step": 3, "val_loss": 0.25, "best_val_loss": 0.1}',
        "{'val_loss': '0.25', 'epoch': '1'}",
        "metrics: {'val_loss': tensor(0.2500, device='cuda:0'), 'n': 3}",
        "{'val_loss': np.float64(0.25)}",
        "   'val_loss': 0.25,",
        "│   val_loss   │   0.25   │",
        "|  val_loss  |  0.25  |",
        "The val_loss: 0.25.",
        "best_val_loss=0.1 val_loss=0.25 val_loss_ema=0.3",
        "best val_loss 0.1, val_loss 0.25",
        "final val_loss 0.25 (größer)",
        "cfg={'lr': 0.1} val_loss=0.25",
        "best=inf val_loss=0.25",
        "val_loss=25.e-2",
        "val_loss: 0.4 -> 0.25",
        "train loss 0.5 val_loss 0.25",
    ],
)
def test_the_usual_forms_are_read(line):
    assert values(f"starting\n{line}\ndone") == [0.25]


@pytest.mark.parametrize(
    "line",
    [
        "best_val_loss=0.1",
        "Best val_loss: 0.1",
        "Best epoch 3: val_loss=0.1",
        "old/val_loss=0.1 val_loss2=0.1 val_loss_ema 0.1 x-val_loss=0.1",
        "saved epoch=1-val_loss=0.52.ckpt",
        "saved val_loss=0.52-v1.ckpt",
        "val_loss improved from 0.5 to 0.4",
        "val_loss=0,52",
        "val_loss 10:32:01",
        "val_loss information",
        "no improvement in val_loss 5 epochs",
        '{"best": {"val_loss": 0.1}, "val_loss": null}',
    ],
)
def test_other_numbers_are_not(line):
    assert values(f"{line}\n") == []


def test_a_word_before_a_name_is_part_of_it():
    text = "step 9: train loss 2.5, val loss 2.75\n"
    assert (values(text, "loss"), values(text, "val loss")) == ([], [2.75])
    assert values('{"train": {"loss": 1}, "val": {"loss": 2}}\n', "val/loss") == [2]
    reader = OutputReader(Printout(("loss",)))
    reader.feed(True, text.encode())
    assert list(reader.names) == ["step", "train loss", "val loss"]


def test_numbers_keep_their_meaning():
    assert values("acc: 93.5%\nacc 1,234.5\nacc=-inf\nacc 9/10\n", "acc") == [
        93.5,
        1234.5,
        -math.inf,
    ]
    assert math.isnan(values(json.dumps({"val_loss": math.nan}))[0])


def test_a_report_has_the_lines_other_numbers_and_the_last_epoch():
    text = "Epoch 2/9\ntook 3 tries - loss: 0.5 - val_loss 0.25\n"
    assert reports(text) == [{"epoch": 2, "loss": 0.5, "val_loss": 0.25}]


def test_equal_values_count_each_time_but_an_echo_does_not():
    text = "epoch 1 val_loss=0.5\nsaving a model with val_loss=0.5\nepoch 2 val_loss=0.5\n"
    assert values(text) == [0.5, 0.5]


@pytest.mark.parametrize("leave", ["\n", "\r     \r"])
@pytest.mark.parametrize("label", ["", "Epoch {}: "])
def test_a_bar_makes_one_report_for_each_pass(leave, label):
    text = "".join(
        "".join(
            bar(n, 4, label.format(epoch), f", loss={last + 4 - n}" * bool(n)) for n in range(5)
        )
        + leave
        for epoch, last in enumerate([7, 3, 3])
    )
    assert values(text, "loss") == [7, 3, 3]


def test_a_bar_over_epochs_makes_one_for_each():
    text = "".join(
        bar(n // 2, 3, "Epochs: ", f", val_loss={9 - (n + 1) // 2}" * bool(n)) for n in range(7)
    )
    assert values(text) == [8, 7, 6]


@pytest.mark.parametrize("form", ["\r{}", "{}\r"])
def test_a_line_that_is_drawn_over_by_hand_is_a_bar(form):
    frames = [[form.format(f"step {n} loss={e + n / 10}") for n in range(4)] for e in (5, 2)]
    assert values("".join("".join(each) + "\n" for each in frames), "loss") == [5.3, 2.3]


def test_a_line_that_repeats_a_bar_gives_its_exact_value():
    text = "".join(
        bar(4, 4, "", f", val_loss={x:.3}") + f"\nval_loss {x}\n" for x in (0.54321, 0.12345)
    )
    assert values(text) == [0.54321, 0.12345]


def test_a_regex_covers_the_rest():
    text = "Test set: 9900/10000 right (99.1%)\n"
    assert values(text, "acc", pattern=r"\((\S+)%\)") == [99.1]
    assert reports(text, "acc", pattern=r"(?P<n>\d+)/.*\((?P<acc>\S+)%") == [
        {"n": 9900, "acc": 99.1}
    ]


@pytest.mark.parametrize(
    "unit", ["a", "a ", "1", "{", "{'a':", "best ", "x=1 ", "\x1b[", "1%|", "\r"]
)
def test_a_hostile_line_is_passed_over(unit):
    assert reports(unit * 200_000 + "\nval_loss=1\n", piece=65536)[-1]["val_loss"] == 1


def test_a_phase_holds_for_the_rest_of_its_line():
    text = "train Loss: 0.5 Acc: 0.9\nval Loss: 0.6 Acc: 0.7\n"
    assert (values(text, "Acc"), values(text, "val Acc")) == ([], [0.7])


def test_a_plateau_is_reported_at_each_epoch():
    assert (
        values("epoch 1 val_loss=0.5 *\nepoch 2 val_loss=0.5\nepoch 3 val_loss=0.5\n") == [0.5] * 3
    )


def test_metrics_on_separate_lines_make_one_report():
    reader = OutputReader(Printout(("loss", "latency")))
    found = reader.feed(False, b"loss=2\nlatency=5\nloss=1\nlatency=6\n")
    assert [each.is_correction for each in found] == [False, True, False, True]
    assert found[-1].values == {"loss": 1, "latency": 6}


def test_a_line_that_is_logged_into_a_bar_is_read():
    text = "".join(bar(n, 3) + f"INFO:root:epoch {n} val_loss={n + 1}\n" for n in range(3))
    assert values(text + bar(3, 3) + "\n") == [1, 2, 3]


def test_a_line_that_sums_a_bar_up_takes_its_place():
    text = "".join(bar(4, 4, "", f", loss={x + 1}") + f"\nloss={x}\n" for x in (5, 3))
    assert values(text, "loss") == [5, 3]


def test_a_bar_that_is_too_quick_to_move_is_read():
    text = "".join(bar(0, 4) + bar(0, 4, "", f", loss={x}") + "\r    \r" for x in (5, 5, 3))
    assert values(text, "loss") == [5, 5, 3]
