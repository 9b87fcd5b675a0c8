"""Fills in the HTML templates of this folder. Every value is escaped."""

from shardweave.errors import require


def render(template: str, **values: object) -> str:
    jinja2 = require("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardweave.report", "."), autoescape=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return str(environment.get_template(template).render(**values))
