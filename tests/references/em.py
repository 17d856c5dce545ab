"""EM routing (Hinton et al. 2018), loop by loop, for one sample's votes (N, J, D).

The two steps are the paper's. The lines before and after them are the departures that `EMRouting` lists.
"""

import math

import torch


def route(
    votes,
    beta_a,
    beta_u,
    iterations=3,
    inverse_temperature=1.0,
    min_variance=0.3,
    tempered=True,
    activations=None,
):
    """Return the scores, the capsules and the responsibilities. With ``activations``, the votes are poses."""
    children, parents = range(votes.shape[0]), range(votes.shape[1])
    a_in = [len(parents) * child.norm() / sum(other.norm() for other in votes) for child in votes]
    poses = [child / child.square().mean().sqrt() for child in votes]

    dim = votes.shape[2]
    if activations is not None:
        a_in = [len(parents) * a / sum(activations) for a in activations]
        scale = sum(a * child.square().mean().sqrt() for a, child in zip(a_in, votes, strict=True)) / sum(
            a_in
        )
        poses = [child / scale for child in votes]

    def m_step(j, shares, inverse_temperature):
        r = [shares[i][j] * a_in[i] for i in children]
        mean = sum(r[i] * poses[i][j] for i in children) / (sum(r) + 1e-6)
        # The 1e-6 acts as one more pose, at zero.
        squares = sum(r[i] * (poses[i][j] - mean) ** 2 for i in children) + 1e-6 * mean**2
        variance = squares / (sum(r) + 1e-6) + min_variance
        if tempered:
            cost = (beta_u[j] + (variance / (1 + min_variance)).sqrt().log()) * sum(r) / math.sqrt(dim)
            return mean, variance, torch.sigmoid(inverse_temperature * (beta_a[j] - cost.sum()) - 2)
        cost = (beta_u[j] + variance.sqrt().log()) * sum(r)
        return mean, variance, torch.sigmoid(inverse_temperature * (beta_a[j] - cost.sum()))

    def e_step(i, fits):
        joint = []
        for j, (mean, variance, a) in enumerate(fits):
            exponent = -((poses[i][j] - mean) ** 2 / (2 * variance)).sum()
            joint.append(a * exponent.exp() / (2 * math.pi * variance).prod().sqrt())
        joint = [p ** (1 / dim) for p in joint] if tempered else joint
        return torch.stack(joint) / sum(joint)

    shares = votes.new_full(votes.shape[:2], 1 / len(parents))
    for t in range(1, iterations + 1):
        fits = [m_step(j, shares, inverse_temperature * t / iterations) for j in parents]
        if t < iterations:
            shares = torch.stack([e_step(i, fits) for i in children])
    capsules = [a * mean / mean.norm() if activations is None else mean * scale for mean, _, a in fits]
    return torch.stack([a for _, _, a in fits]), torch.stack(capsules), shares
