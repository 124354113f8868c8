"""Cutting data into batches so that ranks take equally many steps, with no item repeated."""


def steps_for(items: int, batch_size: int, ranks: int, drop_last: bool) -> int:
    """The steps in which `ranks` get through `items`."""
    whole, rest = divmod(items, batch_size * ranks)
    return whole + (rest > 0 and not drop_last)


def batch_sizes(items: int, batch_size: int, batches: int) -> list[int]:
    """Cut `items` into that many batches, or into single items if there are too few.

    Full batches come first. A batch of one item, which BatchNorm refuses, is avoided if it can be.
    """
    sizes = []
    for left in range(min(batches, items), 0, -1):
        sizes.append(min(batch_size, max(items - 2 * (left - 1), -(-items // left))))
        items -= sizes[-1]
    return sizes


def last_batch_sizes(
    items: int, batch_size: int, ranks: int, ready: int, drop_last: bool
) -> list[int]:
    """Cut a stream's last `items`, which follow `ready` batches that no rank has taken yet."""
    steps = steps_for(items + ready * batch_size, batch_size, ranks, drop_last)
    return batch_sizes(items, batch_size, steps * ranks - ready)
