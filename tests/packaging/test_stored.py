"""What users stored with a release opens in this one. Format 1 is that of version 0.1.0."""

from pathlib import Path

import torch

FORMAT_1 = Path(__file__).parents[1] / "stored/format1.pt"


def test_each_module_of_format_1_gives_its_stored_result(device):
    stored = torch.load(FORMAT_1, weights_only=False)
    assert stored["modules"].keys() == stored["results"].keys() == stored["state_dicts"].keys()
    for name, module in stored["modules"].items():
        torch.testing.assert_close(module.state_dict(), stored["state_dicts"][name], rtol=0, atol=0)
        module.load_state_dict(stored["state_dicts"][name])
        result = module.to(device)(stored["x"].to(device, copy=True))
        torch.testing.assert_close(result.cpu(), stored["results"][name], msg=name)
