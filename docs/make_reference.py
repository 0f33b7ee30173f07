"""Generates reference.md from the code: `python -m docs.make_reference`.

A test fails if the committed page is out of date.
"""

import inspect
import re
import tempfile
from pathlib import Path
from typing import get_args

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typer.main import get_command

from core.protocol.json_codec import encode_json
from core.settings import OptimizerSettings
from optimizer.methods import BUILT_IN_METHODS
from optimizer.services.schemas.base import ListResponse, ResponseModel
from optimizer.services.schemas.tasks import UpdateTaskRequest
from optimizer.services.tasks import get_default_setting
from proxy.api.app import ROUTERS
from proxy.metrics.database_collector import DatabaseCollector
from proxy.metrics.request_metrics import Metrics
from shotcaller import cli
from store import tasks
from store.database import Database

PAGE = Path(__file__).with_name("reference.md")
CONFIG_PATH = Path(__file__).parents[1] / "config.toml"
ROUTES = [route for router in ROUTERS for route in router.routes]
# Each JSON Schema keyword that bounds a value, and its format.
BOUND_FORMATS = {
    "minimum": "≥ {:,}",
    "exclusiveMinimum": "> {:,}",
    "maximum": "≤ {:,}",
    "exclusiveMaximum": "< {:,}",
    "maxLength": "≤ {:,} characters",
}


def format_table(column_names, rows):
    lines = [column_names, ["---"] * len(column_names), *rows]
    cells = ([" ".join(str(cell).split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def format_json(value):
    return f"`{encode_json(value).decode()}`"


def format_model_link(class_name):
    title = class_name.removesuffix("Response")
    return f"[{title}](#{title.lower()})"


def format_type(schema):
    """Return the type that a JSON Schema describes, in words."""
    if "$ref" in schema:
        return format_model_link(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(format_type, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " or ".join(map(format_json, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        return f"list of {format_type(schema.get('items') or schema['prefixItems'][0])}"
    return schema.get("type", "any")


def remove_null(schema):
    """Return the schema of a nullable field's other values."""
    options = [option for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]
    return options[0] if len(options) == 1 else {"anyOf": options}


def format_range(schema):
    bounds = (text.format(schema[key]) for key, text in BOUND_FORMATS.items() if key in schema)
    return ", ".join(bounds)


def format_input_fields(model, get_default):
    """Return the table of a request model's fields. `get_default` takes an attribute name."""
    properties = model.model_json_schema()["properties"]
    rows = []
    for (name, field), public_name in zip(model.model_fields.items(), properties, strict=True):
        schema = remove_null(properties[public_name])
        default = format_json(get_default(name))
        rows.append(
            (
                f"`{public_name}`",
                format_type(schema),
                format_range(schema),
                default,
                field.description,
            )
        )
    return format_table(["Name", "Type", "Range", "Default", "Meaning"], rows)


def is_model(annotation, base_class):
    return inspect.isclass(annotation) and issubclass(annotation, base_class)


def find_response_models(annotation):
    """Yield the response models in a type annotation, each followed by those in its fields."""
    if not is_model(annotation, BaseModel):
        for argument in get_args(annotation):
            yield from find_response_models(argument)
        return
    if not issubclass(annotation, ListResponse):
        yield annotation
    for field in annotation.model_fields.values():
        yield from find_response_models(field.annotation)


def format_response_type(annotation):
    if not is_model(annotation, BaseModel):
        return " or ".join(map(format_response_type, get_args(annotation))) or "text"
    link = format_model_link(next(find_response_models(annotation)).__name__)
    return f"list of {link}" if issubclass(annotation, ListResponse) else link


def render_commands():
    yield "## Commands"
    for name, command in sorted(get_command(cli.app).commands.items()):
        options = [param for param in command.params if param.param_type_name == "option"]
        usage = (
            param.name.upper() if param.required else f"[{param.name.upper()}]"
            for param in command.params
            if param not in options
        )
        yield f"### {' '.join(['shotcaller', name, *usage])}"
        yield command.help
        rows = [
            (
                ", ".join(f"`{flag}`" for flag in option.opts + option.secondary_opts),
                option.help + (f" Also `{option.envvar}`." if option.envvar else ""),
            )
            for option in options
        ]
        if rows:
            yield format_table(["Option", "Meaning"], rows)


def render_settings():
    yield "## Settings"
    yield (
        "Set them in a TOML file with `--config`, or as environment variables: "
        "`optimizer.min_labels` is `SHOTCALLER_OPTIMIZER__MIN_LABELS`. Flags override variables, "
        "and variables override the file."
    )
    section, rows = "", []
    lines = re.findall(r"^(?:# (.*)\n)?(?:\[(.*)\]|(\w+) = (.*))$", CONFIG_PATH.read_text(), re.M)
    for comment, heading, name, default in lines:
        section = f"{heading}." if heading else section
        if comment:
            rows.append((f"`{section}{name or 'NAME'}`", default and f"`{default}`", comment))
    yield format_table(["Setting", "Default", "Meaning"], rows)


def render_routes():
    yield "## Routes"
    yield "[API](api.md) describes the relayed routes, and what all routes have in common."
    rows = (
        (
            f"`{min(route.methods)} {route.path_format}`",
            inspect.getdoc(route.endpoint),
            format_response_type(route.response_model),
        )
        for route in ROUTES
    )
    yield format_table(["Route", "Description", "Response"], rows)


def render_task_settings():
    yield "## A task's settings"
    yield "Change them with `shotcaller set TASK NAME=VALUE`, or `PATCH /v1/tasks/{task}`."
    yield inspect.getdoc(UpdateTaskRequest)
    yield format_input_fields(UpdateTaskRequest, get_default_setting)


def render_run_params():
    yield "## A run's params"
    for name, method in BUILT_IN_METHODS.items():
        yield f"### {name}"
        defaults = {name: field.default for name, field in method.params_type.model_fields.items()}
        yield format_input_fields(method.params_type, defaults.get)


def render_responses():
    yield "## Responses"
    yield (
        'A route that returns a list wraps it as `{"object": "list", "data": [...], '
        '"has_more": false}`. A field that is marked optional can be absent.'
    )
    models = (model for route in ROUTES for model in find_response_models(route.response_model))
    for model in dict.fromkeys(models):
        yield f"### {model.__name__.removesuffix('Response')}"
        yield " ".join(model.__doc__.split())
        parent = model.__base__
        inherited_fields = parent.model_fields if is_model(parent, ResponseModel) else {}
        if inherited_fields:
            yield f"It has the fields of {format_model_link(parent.__name__)}, and these:"
        properties = model.model_json_schema(mode="serialization")["properties"]
        rows = []
        for (name, field), public_name in zip(model.model_fields.items(), properties, strict=True):
            if name in inherited_fields:
                continue
            schema = properties[public_name]
            field_type = (
                format_type(schema)
                if field.is_required()
                else f"{format_type(remove_null(schema))}, optional"
            )
            description = field.description
            if description is None and name in UpdateTaskRequest.model_fields:
                description = "See [the task's settings](#a-tasks-settings)."
            rows.append((f"`{public_name}`", field_type, description))
        yield format_table(["Field", "Type", "Meaning"], rows)


def render_metrics():
    yield "## Metrics"
    with tempfile.TemporaryDirectory() as directory:
        database = Database(f"sqlite:///{directory}/empty.db")
        database.migrate()
        with database.write() as session:
            tasks.get_or_create_task(session, "any").active_version = 1
        exposition = Metrics(DatabaseCollector(database, OptimizerSettings())).render().decode()
        database.close()
    rows = (
        (
            f"`{family.name}{'_total' * (family.type == 'counter')}`",
            family.type,
            family.documentation,
        )
        for family in text_string_to_metric_families(exposition)
        if not family.name.endswith("_created")
    )
    yield format_table(["Name", "Type", "Meaning"], rows)


def render():
    paragraphs = [
        "# Reference",
        "This page is generated from the code by `python -m docs.make_reference`.",
        *render_commands(),
        *render_settings(),
        *render_routes(),
        *render_task_settings(),
        *render_run_params(),
        *render_responses(),
        *render_metrics(),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
