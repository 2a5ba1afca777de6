"""What the native backend refuses, found without loading weights."""

from draftline.configs import EngineSettings
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.support import check_supported


def check_native(settings: EngineSettings) -> None:
    if settings.gpus > 1:
        raise RefusedError("the native engine uses one GPU per actor; set gpus_per_actor: 1 or engine.backend: vllm")
    if settings.engine.vllm_args.get("hf_overrides"):  # the other arguments leave the model what it is
        raise RefusedError("the native engine does not read engine.vllm_args.hf_overrides; use model.config_overrides")
    has_mtp = check_supported(Checkpoint.open(settings.model))
    if settings.model.mtp_head is not None:
        from draftline.models.head_files import read_head_config  # imports PyTorch

        read_head_config(settings.model.mtp_head)
    elif settings.speculation.method == "mtp" and not has_mtp:
        raise RefusedError(
            f"speculation.method is mtp, but {settings.model.name} has no MTP head; "
            "train one with `draftline train-head` and set model.mtp_head"
        )
