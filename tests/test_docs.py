"""The reference has every setting, flag, column and error code, and none that no longer exists."""

import ast
import dataclasses
import re
import sys
import tomllib
import typing
from functools import cache
from importlib import metadata

import pyarrow as pa
import pytest
import typer
import yaml

from draftline import JobConfig
from draftline.cli import app
from draftline.configs.section import Section
from draftline.configs.step import StepConfig
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.kinds import KINDS
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.store.rows import FIXED_COLUMNS, VERDICT_COLUMNS
from tests.markdown import PAGES, ROOT, code_in, page

# The page whose tables have each section's keys. A section inside another is on the same page, unless it is named here.
SECTION_PAGES = {
    **dict.fromkeys(["model", "decoding", "speculation", "engine", "functions"], "settings"),
    **dict.fromkeys(["output", "cluster"], "jobs"),
    "input": "input",
    "serve": "serve",
    "model.api": "api",
}
KIND_PAGES = dict.fromkeys(KINDS, "recipes") | dict.fromkeys(
    ["dedup", "decontaminate", "select", "embed", "classify"], "curating"
)
COMMAND_PAGES = {
    **dict.fromkeys(["run", "try"], "jobs"),
    **dict.fromkeys(["export", "publish", "report"], "export"),
    "status": "output",
    "submit": "clusters",
    "serve": "serve",
    "train-head": "speculation",
}
OTHER_PROGRAMS_FLAGS = {"--build-arg"}


def doc(name):
    return page(f"docs/{name}.md")


def keys_of(section):
    return {field.alias or name for name, field in section.model_fields.items()}


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in sections_in(argument)]


def nested(section, prefix=""):
    """Every section inside this one, by its dotted name."""
    found = {}
    for name, field in section.model_fields.items():
        for inner in sections_in(field.annotation):
            found |= {prefix + name: inner} | nested(inner, f"{prefix}{name}.")
    return found


SECTIONS = nested(JobConfig)
KEYS = {key for section in [*SECTIONS.values(), *(kind.Config for kind in KINDS.values())] for key in keys_of(section)}
COMMANDS = typer.main.get_command(app).commands


def flags_of(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def words_of_tables(name, columns):
    """The words in the code of those columns of a page's tables, so `output.path` gives both of its words."""
    cells = [cell for table in doc(name).tables for row in table.rows for cell in row[columns]]
    return {word for cell in cells for code in code_in(cell) for word in re.findall(r"\w+", code)}


@cache
def package_trees():
    return [ast.parse(path.read_text()) for path in (ROOT / "draftline").rglob("*.py")]


@pytest.mark.parametrize("name", sorted(SECTIONS.keys() - {"steps"}))
def test_every_setting_has_a_row(name):
    where = SECTION_PAGES.get(name) or SECTION_PAGES[name.partition(".")[0]]
    # A small section inside another may be described in its parent's row.
    columns = slice(1) if name in SECTION_PAGES else slice(None)
    assert keys_of(SECTIONS[name]) - words_of_tables(where, columns) == set()


@pytest.mark.parametrize("name", SECTION_PAGES)
def test_the_defaults_that_are_numbers_or_switches_are_those_in_the_reference(name):
    tables = [table for table in doc(SECTION_PAGES[name]).tables if table.titles[1] == "Default"]
    for keys, defaults, *_ in (row for table in tables for row in table.rows):
        for key, written in zip(code_in(keys), defaults.split(", "), strict=False):
            field = SECTIONS[name].model_fields.get(key.rpartition(".")[2])
            if field and re.fullmatch(r"[\d.]+|true|false", written):
                assert field.default in (None, yaml.safe_load(written)), key  # None is settled when the job is planned


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_step_has_its_keys_described(kind):
    config = KINDS[kind].Config
    assert {kind, *keys_of(StepConfig)} - words_of_tables("recipes", slice(1)) == set()
    assert keys_of(config) - keys_of(StepConfig) - words_of_tables(KIND_PAGES[kind], slice(1)) == set()


@pytest.mark.parametrize("name", PAGES)
def test_the_settings_that_a_page_names_exist(name):
    tables = [table for table in page(name).tables if table.titles[1] == "Default"]
    listed = {each.removesuffix(".NAME") for table in tables for each in table.names if not each.startswith("--")}
    assert {each.rpartition(".")[2] for each in listed} - KEYS == set()

    dotted = [re.match(r"(?:--set )?([a-z_.]+)\.([a-z_]+)($|[:=])", code) for code in page(name).code]
    for section, key, _ in (match.groups() for match in dotted if match and match[1] in SECTIONS):
        is_file = key in ("py", "yaml", "safetensors")
        is_source_column = section == "input" and "_" not in key and key not in SECTIONS[section].removed  # as in SQL
        assert key in keys_of(SECTIONS[section]) or is_file or is_source_column, f"{section}.{key}"


@pytest.mark.parametrize("name", PAGES)
def test_the_settings_that_a_page_shows_load(name):
    for block in page(name).blocks:
        values = yaml.safe_load(block.text) if block.language == "yaml" else None
        if isinstance(values, dict) and values.keys() & keys_of(JobConfig):
            JobConfig.parse({"model": "any"} | values)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_on_its_commands_page(name):
    assert flags_of(COMMANDS[name]) - flags_in(doc(COMMAND_PAGES[name]).path.read_text()) == set()


@pytest.mark.parametrize("name", PAGES)
def test_the_commands_and_flags_that_a_page_names_exist(name):
    lines = [line for block in page(name).blocks for line in block.text.splitlines()]
    for line in [*lines, *page(name).code]:
        if used := re.match(r"(?:\$ )?draftline ([a-z][a-z-]*)([^#]*)", line):
            assert flags_in(used[2]) - flags_of(COMMANDS[used[1]]) == set(), line

    scripts = "".join(path.read_text() for path in (ROOT / "benchmarks").glob("*.py"))
    known = {flag for command in COMMANDS.values() for flag in flags_of(command)} | OTHER_PROGRAMS_FLAGS
    if name in ("docs/benchmarks.md", "docs/gpu.md"):
        known |= flags_in(scripts)
    assert {flag for code in page(name).code if code.startswith("--") for flag in flags_in(code)} - known == set()


def test_the_output_columns_are_those_in_the_reference():
    assert doc("output").names_under("Columns") == set(FIXED_COLUMNS) - set(VERDICT_COLUMNS)
    assert set(VERDICT_COLUMNS) - set(doc("recipes").code) == set()


def test_the_columns_that_each_kind_adds_are_those_in_the_reference():
    steps = [
        {"name": "first", "template": "{{ question }}"},
        {"name": "second", "from": "input", "template": "{{ question }}"},
        {"name": "a", "kind": "union", "from": ["first", "second"]},
        {"name": "b", "kind": "explode", "items": "[content]"},
        {"name": "c", "kind": "dedup"},
        {"name": "d", "kind": "decontaminate", "against": "test.jsonl"},
        {"name": "e", "kind": "select", "by": "score", "top": 1},
        {"name": "f", "kind": "embed", "model": "any"},
        {"name": "g", "kind": "classify", "model": "any"},
        {"name": "h", "kind": "compute"},
        {"name": "i", "kind": "gather", "by": "input"},
    ]
    built, functions = JobConfig.parse({"model": "any", "steps": steps}).build_steps(), Functions.load([], 30)
    built[0].parent.inputs = pa.schema({"question": pa.string()})
    for step in built:
        step.bind(functions)
    added = {step.config.kind: set(step.own_columns.names) for step in built}
    assert added.keys() == KINDS.keys()

    [overview] = [table for table in doc("curating").tables if "Adds" in table.titles]
    listed = {code_in(row[0])[0]: set(code_in(row[overview.titles.index("Adds")])) for row in overview.rows}
    assert listed == {kind: columns for kind, columns in added.items() if KIND_PAGES[kind] == "curating"}
    assert {column for kind in added.keys() - listed for column in added[kind]} - set(doc("recipes").code) == set()


def test_the_keys_of_the_status_and_the_manifest_are_those_in_the_reference():
    assert doc("output").names_under("Status") == {field.name for field in dataclasses.fields(JobReport)}
    assert doc("output").names_under("The manifest") == Manifest.model_fields.keys()


def test_the_error_codes_are_those_in_the_reference():
    """A code is the first argument of a `RowError`, or a constant such as `FUNCTION_ERROR = "function_error"`."""
    places = []
    for node in (node for tree in package_trees() for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "RowError":
            places += [node.args[0].body, node.args[0].orelse] if isinstance(node.args[0], ast.IfExp) else node.args[:1]
        elif isinstance(node, ast.Assign) and re.fullmatch(r"[A-Z]+_ERROR", ast.unparse(node.targets[0])):
            places.append(node.value)
    codes = {place.value for place in places if isinstance(place, ast.Constant)}
    assert doc("troubleshooting").names_under("Error codes") == codes


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG.md"])
def test_a_pages_links_lead_somewhere(name):
    for link in (link for link in page(name).links if "://" not in link):
        file, _, anchor = link.partition("#")
        target = (page(name).path.parent / file).resolve() if file else page(name).path
        assert target.exists(), link
        assert not anchor or anchor in page(target).anchors, link


@pytest.mark.parametrize("name", PAGES)
def test_the_source_files_that_a_page_names_exist(name):
    folders = ("draftline", "tests", "benchmarks", "configs", "infra")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {code for code in page(name).code if re.fullmatch(r"[\w/]+\.py", code)}
    assert {each for each in named if not any(file.endswith(f"/{each}") for file in files)} == set()


def test_the_readme_lists_every_page():
    assert {name for name in PAGES if name.startswith("docs/")} - set(page("README.md").links) == set()


def test_every_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = {_normalised(re.match(r"[\w.-]+", each)[0]) for each in [*project["dependencies"], *extras]}
    declared |= {"draftline", "triton"}  # PyTorch's builds for CUDA bring the Triton that fits them

    modules = set()
    for node in (node for tree in package_trees() for node in ast.walk(tree)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules.update([node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names])
    libraries = metadata.packages_distributions()
    for module in {each.partition(".")[0] for each in modules} - sys.stdlib_module_names:
        assert declared & {_normalised(each) for each in libraries.get(module, [module])}, module


def test_every_data_file_of_the_package_goes_into_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["draftline"]
    package = ROOT / "draftline"
    files = {path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    packed = {path for pattern in [*patterns, "**/*.py"] for path in package.glob(pattern)}
    assert {path for path in files - packed if not path.name.startswith(".")} == set()


def _normalised(library):
    return re.sub(r"[-_.]+", "-", library).lower()
