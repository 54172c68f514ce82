import torch

from hf_mod.convert import calibration, thresholds


def _ids(samples):
    flat = samples.ids[samples.real]
    length = min(samples.length, len(flat))
    return flat[: len(flat) // length * length].view(-1, length)


def calibrate(model, samples, scratch, seed, prompt):
    if not prompt:
        calibration.calibrate(model, _ids(samples), scratch, seed)


@torch.no_grad()
def regrid(decoder, budgets, prompt):
    config, table = decoder.config, decoder.routing(prompt)[1]
    table.note_capacities()
    capacities, th = zip(*(table.row(config, budget) for budget in budgets), strict=True)
    table.capacities, table.thresholds = torch.tensor(capacities).to(table.capacities), torch.stack(th)
    setattr(config, "prompt_budgets" if prompt else "budgets", list(budgets))


def recalibrate(decoder, samples, trained, grid, show, prompt):
    if not prompt:
        thresholds.recalibrate(decoder, _ids(samples), trained, grid, show)
