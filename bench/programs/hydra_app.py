"""A Hydra app whose job is one small torch computation."""

import hydra
import probe


@hydra.main(version_base=None)
def main(cfg):
    import torch

    probe.note(job=cfg.x)
    return torch.ones(cfg.x + 1).sum().item()


if __name__ == "__main__":
    main()
