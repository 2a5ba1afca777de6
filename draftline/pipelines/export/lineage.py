"""Which step wrote the replies that a step's rows carry, judge or descend from."""

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.manifest import Manifest

_WRITERS = ("generate", "union")


class Lineage:
    def __init__(self, output: JobOutput, manifest: Manifest) -> None:
        """`manifest` is that of the step whose rows are read."""
        self._manifest = manifest
        # A step's folder that was moved out of its recipe knows no other step.
        self._steps = {folder.manifest.name: folder.manifest for folder in output.folders}

    def writer(self, name: str) -> Manifest | None:
        """The `generate` or `union` step whose reply columns the rows of step `name` have."""
        manifest = self._steps.get(name)
        if manifest is None or manifest.kind in _WRITERS:
            return manifest
        return self.writer(manifest.path[-1]) if manifest.path and manifest.kind != "explode" else None

    def model(self, name: str, member: str | None = None) -> ModelConfig | None:
        """The model that wrote a reply of step `name`. In a union, `member` is the row's `step`."""
        writer = self.writer(name)
        if writer and writer.kind == "union":
            return self.model(member or writer.sources[0])
        return writer.config.model if writer else None

    def writers(self, *, several: bool = False) -> list[str]:
        """The steps up to this one that wrote replies, the nearest last. With `several`, more than one to a prompt."""
        found = [self.writer(name) for name in (*self._manifest.path, self._manifest.name)]
        return list(dict.fromkeys(each.name for each in found if each and _writes(each, several)))

    def reply_step(self, asked: str | None, *, pairs: bool) -> str:
        """The step to take conversations from: `asked`, or else this one, or else the only earlier one that fits."""
        own, path = self._manifest.name, self._manifest.path
        if asked is not None:
            if asked not in (*path, own):
                steps = ", ".join(path) or "there is none"
                raise RefusedError(f"--reply must name a step that the exported rows came through ({steps})", "--reply")
            return asked
        if not set(path) <= set(self._steps):
            return own
        writer, fitting = self.writer(own), self.writers(several=pairs) or self.writers()
        # A step that reads a union is most likely its judge, however many replies it writes itself.
        may_judge = pairs and any(self._steps[name].kind == "union" for name in fitting[:-1])
        if writer and (not path or (writer.name in fitting and not may_judge)):
            return own
        if len(fitting) == 1:
            return fitting[0]
        if not fitting:
            raise RefusedError("no step wrote a conversation; use --format jsonl, or --format table with --column")
        raise RefusedError(f"say whose replies to export; add --reply with one of {', '.join(fitting)}", "--reply")


def _writes(writer: Manifest, several: bool) -> bool:
    if writer.kind == "union":
        return True
    decoding = writer.config.decoding
    if decoding.strategy == "score":
        return False
    return not several or decoding.n > 1 or bool(getattr(writer.step, "until", None))
