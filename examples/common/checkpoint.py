"""Saves and resumes through torch.distributed.checkpoint, on any mesh."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from common.job import UsageError, gather, on_every_rank
from common.trainer import Trainer

# Written last, so a folder that lacks it is the remains of an interrupted save.
_CONFIG = "config.json"
_KEEP = 2


class Checkpoints:
    """A folder of step-N folders, which all ranks can reach. `config` has flags as its keys."""

    def __init__(self, folder: Path, trainer: Trainer, config: dict[str, int]) -> None:
        self.folder = folder
        self._trainer = trainer
        self._config = config

    def resume(self) -> int:
        """Loads the newest checkpoint and returns its step, or 0 if there is none."""
        step = on_every_rank(self._newest_step)
        if len(set(gather(step))) > 1:
            raise UsageError(f"--checkpoint {self.folder} must be a folder that all nodes share")
        if step:
            state = self._state()
            try:
                dcp.load(state, checkpoint_id=self._path(step))
            except dcp.CheckpointException as error:
                raise UsageError(
                    f"{self._path(step)} is damaged ({_cause(error)}). "
                    "Remove it to resume from the checkpoint before it."
                ) from None
            set_state_dict(
                self._trainer.model,
                self._trainer.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        return step

    def save(self, step: int) -> None:
        try:
            dcp.save(self._state(), checkpoint_id=self._path(step))
        except dcp.CheckpointException as error:
            raise UsageError(f"cannot save {self._path(step)}: {_cause(error)}") from None
        if dist.get_rank() == 0:
            draft = self._path(step) / f"{_CONFIG}.tmp"
            draft.write_text(json.dumps(self._config))
            draft.replace(draft.with_name(_CONFIG))
            for old in self._steps()[:-_KEEP]:
                (self._path(old) / _CONFIG).unlink()
                shutil.rmtree(self._path(old))
        dist.barrier()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _steps(self) -> list[int]:
        names = (path.parent.name for path in self.folder.glob(f"step-*/{_CONFIG}"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[1-9]\d*", name))

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._trainer.model, self._trainer.optimizer)
        return {"model": model, "optimizer": optimizer}

    def _newest_step(self) -> int:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()  # fails now, not after the training
            step = max(self._steps(), default=0)
            saved = json.loads((self._path(step) / _CONFIG).read_text()) if step else self._config
        except (OSError, ValueError) as error:
            raise UsageError(f"--checkpoint {self.folder} is no usable folder: {error}") from None
        # No weight depends on the sequence length.
        differing = [n for n in self._config if n != "seq_len" and saved.get(n) != self._config[n]]
        if differing:
            flags = " ".join(f"--{name} {saved.get(name)}" for name in differing)
            raise UsageError(
                f"{self._path(step)} holds another model. Pass {flags}, or another --checkpoint."
            )
        return step


def _cause(error: dcp.CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])
