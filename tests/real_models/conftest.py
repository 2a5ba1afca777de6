import json
import subprocess
import sys

import psutil
import pytest

from tests.processes import kill_all


@pytest.fixture
def start(tmp_path):
    """`start(command, settings, *arguments)` starts `draftline`. Whatever is left running is ended."""
    started = []

    def command(name, settings, *arguments):
        path = tmp_path / f"settings-{len(started)}.yaml"
        path.write_text(json.dumps(settings))
        line = [sys.executable, "-m", "draftline.cli", name, str(path), *map(str, arguments)]
        started.append(psutil.Popen(line, stdin=subprocess.DEVNULL))
        return started[-1]

    yield command
    for process in started:
        if process.poll() is None:
            kill_all([*process.children(recursive=True), process])
