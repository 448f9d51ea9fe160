"""How the patch says that it cannot do something."""

from typing import NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"thinops' attention for transformers does not support {what}. "
        "patch_transformers(model, attention=False) keeps the model's own."
    )


def refuse_sparse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"thinops' sparse attention for transformers does not support {what}."
    )
