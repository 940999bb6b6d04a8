"""`brograph.torch.export`, and `.pt2` files as the sources of commands."""

import json
import subprocess
import sys

import numpy as np
import pytest

import brograph as bg
from brograph.cli import main

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from families import Function  # noqa: E402

pytestmark = pytest.mark.peers
nn, Dim = torch.nn, torch.export.Dim


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, *, mask):
        return {"y": self.layer(x) * mask[:, None], "count": mask.sum()}


def exported():
    model, batch = Masked(), Dim("batch", max=16)
    shapes = {"x": {0: batch}, "mask": {0: batch}}
    return model, torch.export.export(model, (torch.ones(5, 4),), {"mask": torch.ones(5)}, dynamic_shapes=shapes)


def test_inputs_go_by_name_and_lengths_keep_their_range():
    model, program = exported()
    program, x, mask = bg.torch.export(program), torch.randn(1, 4), torch.ones(1)
    expected = model(x, mask=mask)["y"].detach().numpy()
    model.layer.weight.data.zero_()
    np.testing.assert_allclose(program(mask=mask.numpy(), x=x.numpy())["y"].numpy(), expected, atol=1e-6)
    with pytest.raises(ValueError, match="16"):
        program(np.ones((17, 4), np.float32), np.ones(17, np.float32))


def test_an_artifact_runs_with_no_pytorch(tmp_path):
    bg.torch.export(exported()[1]).save(tmp_path / "model.bgx")
    script = f"""
import sys, numpy as np, brograph as bg
assert bg.load({str(tmp_path / "model.bgx")!r})(np.ones((2, 4), "float32"), np.ones(2, "float32"))["count"].item() == 2
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_written_buffer_is_a_state_and_a_written_input_a_result():
    model = Function(lambda self, x: self.total.add_(x.mul_(2)) + 1, total=nn.Buffer(torch.zeros(2)))
    program = bg.torch.export(model, (torch.ones(2),))
    results = [[each.tolist() for each in program(np.ones(2, np.float32))] for _ in range(2)]
    assert results == [[[3, 3], [2, 2]], [[5, 5], [2, 2]]]


def test_branches_and_lengths_from_data():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,))[x > -2]

    program = bg.torch.export(Function(forward), (torch.ones(3),), dynamic_shapes=[({0: Dim.DYNAMIC},)])
    assert program(np.float32([1, 2, 3, 4])).tolist() == [2, 4, 6, 8]
    assert program(np.float32([-5, 1])).tolist() == [0]


def test_an_op_that_we_lack_is_refused_by_name():
    def forward(self, x):
        return torch.lgamma(x)

    with pytest.raises(NotImplementedError, match=r"aten\.lgamma\.default at test_exporting\.py:\d+"):
        bg.torch.export(Function(forward), (torch.ones(2),))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return caught.value.code, *capsys.readouterr()

    return call


def test_a_file_is_a_source_for_every_command(command):
    model, program = exported()
    torch.export.save(program, "model.pt2")
    np.save("x.npy", x := np.ones((2, 4), np.float32))
    np.save("mask.npy", mask := np.float32([1, 0]))
    inputs = "--input", "x=x.npy", "--input", "mask=mask.npy"
    assert command("compile", "model.pt2", "-o", "model.bgx")[0] == 0
    for source in ("model.pt2", "model.bgx"):
        assert command("run", source, *inputs, "-o", "out.npz")[0] == 0
        expected = model(torch.tensor(x), mask=torch.tensor(mask))["y"].detach().numpy()
        np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-6)
    assert command("check", "model.pt2", *inputs)[0] == 0
    assert "test_exporting.py" in command("profile", "model.pt2", *inputs)[1]
    assert "matmul" in command("ir", "model.pt2")[1]
    assert [each["name"] for each in json.loads(command("info", "model.pt2", "--json")[1])["inputs"]] == ["x", "mask"]
    assert "Outputs:" in command("info", "model.pt2")[1]


def test_other_files_are_refused(command, tmp_path):
    (tmp_path / "text.pt2").write_text("text")
    torch.save({}, "weights.pt2")
    for name, message in {"text": "a zip archive", "weights": "cannot load it", "missing": "missing.pt2"}.items():
        code, _, error = command("compile", f"{name}.pt2", "-o", "model.bgx")
        assert code and message in error
