"""Whether the native engine can run a checkpoint, found without its weights."""

from importlib.metadata import version

from draftline import __version__
from draftline.models.checkpoint import Checkpoint
from draftline.models.file_cache import remembered
from draftline.models.hub import description_files


def check_supported(checkpoint: Checkpoint) -> bool:
    """Refuse a family, option, quantised format or adapter that cannot be loaded. Gives whether it has MTP layers.

    Finding out imports PyTorch, which takes seconds, so a pass is remembered. Loading the model checks all again.
    """

    def check() -> bool:
        from draftline.models.families import parse_architecture
        from draftline.models.weights import check_weights

        architecture = parse_architecture(checkpoint.text_config)
        check_weights(checkpoint)
        return bool(architecture.mtp_layers)

    adapter = checkpoint.adapter.config if checkpoint.adapter else None
    question = ["native", __version__, version("transformers"), checkpoint.text_config, adapter]
    return remembered(question, description_files(checkpoint.folder), check)
