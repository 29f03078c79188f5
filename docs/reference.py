"""A MkDocs hook that makes the reference pages from docstrings.

It inspects the imported package, because many functions are made by factories that the source alone does not show.
"""

import functools
import inspect
import itertools
import re

from mkdocs.structure.files import File

import tinygrad_de as td

NAMESPACES = [
    "tinygrad_de",
    "tinygrad_de.linalg",
    "tinygrad_de.special",
    "tinygrad_de.random",
    "tinygrad_de.distributions",
    "tinygrad_de.nn",
    "tinygrad_de.nn.functional",
    "tinygrad_de.nn.init",
    "tinygrad_de.nn.utils",
    "tinygrad_de.nn.utils.parametrizations",
    "tinygrad_de.nn.utils.rnn",
    "tinygrad_de.optim",
    "tinygrad_de.optim.lr_scheduler",
    "tinygrad_de.models",
    "tinygrad_de.training",
    "tinygrad_de.distributed",
]


def _public_names(module):
    """The package's own functions and classes that a module offers. One that is not a package must define them."""
    exported = getattr(module, "__all__", None)
    own = "tinygrad_de" if exported or hasattr(module, "__path__") else module.__name__
    offered = {name: getattr(module, name) for name in exported or dir(module) if not name.startswith("_")}
    names = [name for name, x in offered.items() if callable(x) and str(x.__module__).startswith(own)]
    return sorted(names, key=str.lower)


def _prose(text):
    """Formulas are full of *, [ and <, so only `code` keeps its meaning in Markdown."""
    return re.sub(r"`[^`]*`|[*\[_<]", lambda found: found[0] if found[0][0] == "`" else f"&#{ord(found[0])};", text)


def _paragraph(text):
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if section := re.match(r"(\w+):\n(?= )", text):
        return f"**{section[1]}**\n\n" + re.sub(r"^    (\S+):", r"- `\1`:", text[section.end() :], flags=re.MULTILINE)
    return text if text.startswith("    ") else _prose(text)


def _signature(name, member):
    """Without the types, which editors show and which would bury the defaults."""
    try:
        parameters = inspect.signature(member).parameters.values()
    except (TypeError, ValueError):  # A property, or an exception class.
        return ""
    plain = inspect.Signature([x.replace(annotation=x.empty) for x in parameters if x.name != "self"])
    return f"```python\n{name}{plain}\n```"


def _entry(name, member, heading):
    paragraphs = inspect.cleandoc(member.__doc__ or "").split("\n\n")
    return [f"{heading} `{name}`", _signature(name, member), *map(_paragraph, paragraphs)]


def _methods(kind, listed):
    """Public methods and properties, except those inherited from a class that has an entry of its own."""
    bases = itertools.takewhile(lambda base: base is kind or base not in listed, kind.__mro__)
    names = [name for base in bases if base.__module__.startswith("tinygrad_de") for name in vars(base)]
    members = {name: getattr(kind, name, None) for name in names if not name.startswith("_")}
    return {name: x for name, x in members.items() if inspect.isfunction(x) or isinstance(x, property)}


def _page(namespace):
    module = functools.reduce(getattr, namespace.split(".")[1:], td)
    members = {name: getattr(module, name) for name in _public_names(module)}
    parts = [f"# {namespace}", _prose(inspect.getdoc(module).split("\n\n")[0])]
    for name, member in members.items():
        parts += _entry(name, member, "##")
        for method, function in (
            _methods(member, [td.Tensor, *members.values()]).items() if inspect.isclass(member) else ()
        ):
            parts += _entry(f"{name}.{method}", function, "###")
    return "\n\n".join(parts)


def on_config(config):
    config.nav.append({"Reference": [f"reference/{namespace}.md" for namespace in NAMESPACES]})


def on_files(files, config):
    for namespace in NAMESPACES:
        files.append(File.generated(config, f"reference/{namespace}.md", content=_page(namespace)))
    return files
