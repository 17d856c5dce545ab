"""Draw one step of SOM routing in two dimensions, for docs/som-routing.md."""

import matplotlib.pyplot as plt
import torch

from benchmarks._measure import IMAGES
from somcaps import SOMRouting


def main() -> None:
    torch.manual_seed(0)
    centres = torch.tensor([[1.0, 0.45], [-0.8, 0.7], [-0.1, -1.0]]).repeat_interleave(
        torch.tensor([26, 11, 11]), 0
    )
    votes = (centres + 0.15 * torch.randn_like(centres))[None, :, None]
    router = SOMRouting.thesis(3, 2, lr=2.0)
    before = torch.tensor([[0.3, 0.6], [-0.7, 0.0], [0.45, -0.5]])
    router.parents.copy_(before)
    won = router.assignments(votes)[0].argmax(1)
    scores, after = (output[0] for output in router(votes))

    figure, (compete, move, score) = plt.subplots(1, 3, figsize=(9.5, 3.3), layout="constrained")
    for axis, parents in ((compete, before), (move, after)):
        axis.scatter(*votes[0, :, 0].t(), c=[f"C{j}" for j in won], s=12, alpha=0.5)
        for j, parent in enumerate(parents):
            axis.annotate(
                "", parent.tolist(), (0, 0), arrowprops={"color": f"C{j}", "width": 1.5, "headwidth": 8}
            )
        axis.set(xticks=[], yticks=[], aspect="equal", xlim=(-1.4, 1.5), ylim=(-1.5, 1.4))
    for j, (old, new) in enumerate(zip(before, after, strict=True)):
        move.plot([0, old[0], new[0]], [0, old[1], new[1]], ":", color=f"C{j}")
    score.bar([f"parent {j}" for j in range(3)], scores, color=["C0", "C1", "C2"])
    score.axhline(0, color="black", linewidth=0.8)
    compete.set_title("1. Each vote (dot) is won by the\nmost similar parent (arrow)", fontsize=10)
    move.set_title("2. Parents move toward\nthe votes that they won", fontsize=10)
    score.set_title("3. A score is a parent's mean\ninner product with the votes", fontsize=10)
    figure.savefig(IMAGES / "som-routing.png", dpi=90)


if __name__ == "__main__":
    main()
