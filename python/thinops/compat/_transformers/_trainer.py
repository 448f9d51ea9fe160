"""Label smoothing, for which Trainer keeps the labels from the model and asks it for its logits."""

import functools
import inspect
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from thinops.compat._transformers._hooks import AfterImport
from thinops.compat._transformers._logits import warn_formed

SMOOTHING = "thinops_smoothing"  # a keyword for the patched forward: labels, epsilon, their count


def _can_smooth(trainer: Any, return_outputs: bool) -> bool:
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = getattr(model, "_orig_mod", model)  # torch.compile
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
    if not (model.training and getattr(vars(model).get("_thinops"), "loss", False)):
        return False
    can = (
        not return_outputs
        and trainer.compute_loss_func is None
        and type(trainer.label_smoother).__module__.startswith("transformers.")
        and trainer.label_smoother.ignore_index == -100
        and getattr(inspect.unwrap(model.forward), "__name__", None) == "thinops_forward"
        and model._get_name() in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()  # or it does not shift
    )
    if not can:
        warn_formed("this trainer reads them, to smooth the labels")
    return can


def _wrap(module: Any) -> None:
    original = module.Trainer.compute_loss

    @functools.wraps(original)
    def compute_loss(
        self: Any,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        smoother = self.label_smoother
        if smoother is None or "labels" not in inputs or not _can_smooth(self, return_outputs):
            return original(self, model, inputs, return_outputs, num_items_in_batch)
        smoothing = inputs.pop("labels"), smoother.epsilon, num_items_in_batch
        return original(self, model, {**inputs, SMOOTHING: smoothing}, False, num_items_in_batch)

    module.Trainer.compute_loss = compute_loss


AfterImport("transformers.trainer", _wrap).attach()
