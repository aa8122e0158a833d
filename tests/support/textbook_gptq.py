"""GPTQ to int4 as plain loops in float64, by the equations of Optimal Brain Quantization."""

import torch

SHRINK_FACTORS = [1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7]


def nearest_int4(values, step):
    return (values / step).round().clamp(-8, 7) * step


def textbook_gptq(weight, hessian, blocks, *, step=None, rows_per_scale=1, sweeps=2, damping=0.01):
    """Returns the rounded weight [rows, columns]. `blocks` lists each block's columns, in order.

    Unless `step` fixes the scale, each run of `rows_per_scale` rows takes the best of several.
    """
    original, hessian = weight.double(), hessian.double()
    damped = hessian + damping * hessian.diagonal().mean() * torch.eye(len(hessian))
    order = [column for block in blocks for column in block]
    inverse, spreads, costs = damped.inverse(), {}, {}
    for j in order:
        spreads[j], costs[j] = inverse[j] / inverse[j, j], 1 / inverse[j, j]
        inverse = inverse - torch.outer(inverse[j], spreads[j])

    def rounded(weight, block, step, carries_errors=True):
        weight, loss = weight.clone(), 0
        for j in block:
            error = weight[:, j] - nearest_int4(weight[:, j], step)
            loss = loss + error.square() * costs[j]
            if carries_errors:
                weight -= torch.outer(error, spreads[j])
        return weight, loss

    def over_shared_rows(values, reduce):
        parts = values.split(rows_per_scale)
        return torch.cat([reduce(part).expand(len(part)) for part in parts])

    def best_step(weight, block):
        usual = over_shared_rows(weight[:, block].abs().amax(1), torch.max) / 7
        losses = [rounded(weight, block, usual * f, len(block) <= 32)[1] for f in SHRINK_FACTORS]
        best = torch.stack([over_shared_rows(loss, torch.sum) for loss in losses]).argmin(0)
        return usual * torch.tensor(SHRINK_FACTORS, dtype=torch.float64)[best]

    weight, steps = original, {}
    for block in blocks:
        block_step = best_step(weight, block) if step is None else step
        weight = rounded(weight, block, block_step)[0]
        steps |= dict.fromkeys(block, block_step)
    for j in order * sweeps:
        optimum = weight[:, j] - (weight - original) @ damped[j] / damped[j, j]
        weight[:, j] = nearest_int4(optimum, steps[j])
    return weight.float()
