"""Resuming from the folders of torch.distributed.checkpoint, accelerate and Lightning Fabric."""

import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

from polyaccel import latest_step, load_checkpoint, save_checkpoint
from polyaccel.cli import main
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointFormatError,
    CheckpointMismatchError,
)

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]


def start(seed, order=list):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(order(list(model.parameters())), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(run, steps=2):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        run["model"](torch.arange(24.0).reshape(6, 4).sin()).square().sum().backward()
        run["optimizer"].step()
        run["scheduler"].step()


def assert_go_on_alike(first, resumed):
    train(first)
    train(resumed)
    weights = [run["model"].state_dict() for run in (first, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def save_dcp(run, path, by_name=True):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state = {name: part.state_dict() for name, part in run.items()}
    if by_name:
        state["model"], state["optimizer"] = get_state_dict(run["model"], run["optimizer"])
    checkpoint.save(state | {"epoch": 7}, checkpoint_id=path, no_dist=True)


@pytest.mark.parametrize(("by_name", "order"), [(True, list), (True, reversed), (False, list)])
def test_a_job_resumes_from_a_dcp_run_folder_and_goes_on_in_it(by_name, order, tmp_path):
    first, resumed = start(0), start(1, order)
    for step in (9, 10):
        train(first, 1)
        save_dcp(first, tmp_path / f"step-{step}", by_name)
    shutil.copytree(tmp_path / "step-9", tmp_path / "step-11")
    (tmp_path / "step-11/.metadata").unlink()
    assert latest_step(tmp_path) == 10
    assert load_checkpoint(tmp_path, into=resumed | {"epoch": 0}, missing_ok=True)["epoch"] == 7
    assert_go_on_alike(first, resumed)
    assert load_checkpoint(tmp_path, step=9)["scheduler"]["last_epoch"] == 1
    with pytest.raises(CheckpointDamagedError, match="did not finish"):
        load_checkpoint(tmp_path / "step-11", missing_ok=True)
    save_checkpoint(tmp_path, resumed, step=12, keep=1)
    assert latest_step(tmp_path) == 12
    assert (tmp_path / "step-10/.metadata").exists()


def test_fallback_takes_the_step_before_a_damaged_one_of_another_tool(tmp_path, caplog):
    first, resumed = start(0), start(1)
    for step in (1, 2, 3):
        train(first, 1)
        save_dcp(first, tmp_path / f"step-{step}")
    (tmp_path / "step-3/__0_0.distcp").write_bytes(b"")
    with pytest.raises(CheckpointDamagedError, match="step-3"):
        load_checkpoint(tmp_path, into=resumed)
    load_checkpoint(tmp_path, into=resumed, fallback=True)
    assert resumed["scheduler"].last_epoch == 2 and "Falling back to step 2" in caplog.text


def test_damage_to_a_dcp_folder_is_named_and_changes_nothing(tmp_path):
    save_dcp(first := start(0), tmp_path)
    data = (file := tmp_path / "__0_0.distcp").read_bytes()
    weight, resumed = first["model"][2].weight.detach().numpy().tobytes(), start(1)
    for spoil, why in [
        (lambda: file.write_bytes(data.replace(weight, weight[::-1])), "fails its checksum"),
        (lambda: file.write_bytes(data[:900]), "is truncated"),
        (file.unlink, "is missing"),
    ]:
        spoil()
        with pytest.raises(CheckpointDamagedError, match=f"{file.name}.* {why}"):
            load_checkpoint(tmp_path, into=resumed)
    assert torch.equal(resumed["model"][0].weight, start(1)["model"][0].weight)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_a_job_resumes_from_accelerates_run_folder(safe, tmp_path, capsys):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    first, resumed = start(0), start(1)
    *_, second = accelerator.prepare(*first.values(), nn.Linear(2, 2))
    for _ in range(2):
        train(first, 1)
        folder = accelerator.save_state(safe_serialization=safe)
    load_checkpoint(tmp_path, into=resumed | {"model_1": (other := nn.Linear(2, 2))})
    assert torch.equal(other.weight, second.weight)

    alone, renamed = start(2)["model"], start(3)
    load_checkpoint(folder, into=alone)
    mapping = {"model": "net", "optimizer": "opt"}
    into = {"net": renamed["model"], "opt": renamed["optimizer"]}
    load_checkpoint(folder, into=into, mapping=mapping)
    for model in (alone, renamed["model"]):
        torch.testing.assert_close(model.state_dict(), first["model"].state_dict())
    assert load_checkpoint(folder).keys() == alone.state_dict().keys()
    with pytest.raises(CheckpointMismatchError, match=r"missing.*: optim\n.*optimizer"):
        load_checkpoint(folder, into={"model": alone, "optim": renamed["optimizer"]})

    output = tmp_path / "optimizer.safetensors"
    for words in (["show"], ["verify"], ["export", output, "--part", "optimizer"]):
        assert main(["checkpoint", words[0], *map(str, [tmp_path, *words[1:]])]) == 0
    assert "random_states_0" in capsys.readouterr().out
    slot = first["optimizer"].state_dict()["state"][0]["exp_avg"]
    assert torch.equal(safetensors.torch.load_file(output)["state.0.exp_avg"], slot)
    assert_go_on_alike(first, resumed)


def test_a_job_resumes_from_fabrics_file(tmp_path):
    from lightning_fabric import Fabric

    first, resumed = start(0), start(1)
    train(first)
    Fabric(accelerator="cpu").save(
        tmp_path / "last.ckpt", first | {"loss": torch.nn.functional.mse_loss}
    )
    load_checkpoint(tmp_path / "last.ckpt", into=resumed)
    assert_go_on_alike(first, resumed)


def test_numbered_folders_are_steps_only_when_that_is_clear(tmp_path):
    for name in ("7", "seed_2", "epoch_1", "step_50"):
        (tmp_path / name).mkdir()
        safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / name / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"several series.*epoch_1.*step_50"):
        load_checkpoint(tmp_path, missing_ok=True)
    shutil.rmtree(tmp_path / "step_50")
    assert latest_step(tmp_path) == 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("saved_model.pb", "SavedModel"),
        ("mp_rank_00_model_states.pt", "DeepSpeed"),
        ("__0.metadata", "each rank wrote for itself"),
        ("latest_checkpointed_iteration.txt", "Megatron"),
    ],
)
def test_a_folder_of_an_unread_kind_is_named(name, kind, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(CheckpointFormatError, match=kind):
        load_checkpoint(tmp_path, missing_ok=True)


@pytest.mark.parametrize("tool", ["trainer", "dcp"])
def test_a_state_resumes_from_the_last_step_beside_a_final_model(tool, tmp_path, caplog):
    first, resumed, final = start(0), start(1), start(2)["model"]
    train(first)
    (step := tmp_path / "checkpoint-2").mkdir()
    if tool == "dcp":
        save_dcp(first, step)
    else:
        for name, part in first.items():
            file = "pytorch_model.bin" if name == "model" else f"{name}.pt"
            torch.save(part.state_dict(), step / file)
    torch.save(final.state_dict(), top := tmp_path / "pytorch_model.bin")
    assert latest_step(tmp_path) == 2
    alone = load_checkpoint(tmp_path, into={"model": start(3)["model"]})["model"]
    torch.testing.assert_close(alone.state_dict(), first["model"].state_dict())
    load_checkpoint(tmp_path, into=resumed)
    assert "from the last step" in caplog.text
    assert_go_on_alike(first, resumed)

    load_checkpoint(tmp_path, into=alone)
    torch.testing.assert_close(alone.state_dict(), final.state_dict())
    assert "The final model is loaded" in caplog.text
    assert main(["checkpoint", "verify", str(tmp_path)]) == 0
    top.write_bytes(top.read_bytes()[:-99])
    assert main(["checkpoint", "verify", str(tmp_path)]) == 1


def test_an_adapter_beside_a_model_is_not_passed_over_in_silence(tmp_path):
    for name in ("model", "adapter_model"):
        safetensors.torch.save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    model = torch.nn.ParameterDict({"model": torch.zeros(1)})
    for into in (None, model, {"model": model}):
        with pytest.raises(CheckpointMismatchError, match="a model and an adapter"):
            load_checkpoint(tmp_path, into=into)
    assert main(["checkpoint", "export", str(tmp_path), str(tmp_path / "out.pt")]) != 0
    assert list(load_checkpoint(tmp_path / "model.safetensors")) == ["model"]


def test_a_dcp_folder_of_raw_tensors_is_not_called_damaged(tmp_path):
    from torch.distributed.checkpoint import filesystem, save

    raw = filesystem.SerializationFormat.SAFETENSORS
    writer = filesystem.FileSystemWriter(tmp_path, serialization_format=raw)
    save({"w": torch.ones(2)}, storage_writer=writer, no_dist=True)
    with pytest.raises(CheckpointFormatError, match="SAFETENSORS"):
        load_checkpoint(tmp_path)
