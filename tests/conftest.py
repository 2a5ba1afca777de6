from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, **config)` gives the folder of a random checkpoint, made once."""
    from tests.tiny import make_checkpoint

    @cache
    def folder(architecture="llama", **options):
        return make_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **options)

    return folder
