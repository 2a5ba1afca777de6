"""The online endpoint's settings."""

from draftline.configs.section import Section


class ServeConfig(Section):
    pass
