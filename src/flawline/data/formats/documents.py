"""Parses the JSON and XML files in a data set directory."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from lxml import etree

from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_bytes
from flawline.utils.limits import MAX_DOCUMENT_BYTES, translate_recursion_error

EMPTY_FILE_TAG = "empty-file"
# Data set directories also hold unrelated files, which need not be valid. The zero bytes match UTF-16.
_JSON_LABEL_KEYS = re.compile(rb'"(images|annotations|annotation_id|categories|shapes|imagePath|defect_name)"|"\x00')
_XML_LABEL_TAGS = re.compile(rb"<annotation|<\x00", re.IGNORECASE)
_XML_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)


def parse_document(file: Path) -> Any:
    """Return the JSON value or XML root element in `file`, or None if it cannot hold labels.

    An XML file without content gives an element with `EMPTY_FILE_TAG`, which the Pascal VOC reader reports.
    """
    content = read_bytes(file, MAX_DOCUMENT_BYTES)
    with translate_recursion_error(file):
        if file.suffix.lower() == ".json":
            return _parse_json(file, content)
        return _parse_xml(file, content)


def _parse_json(file: Path, content: bytes) -> Any:
    """Return the value in `content`, the bytes of `file`, or None if it has no key of a label format."""
    if not _JSON_LABEL_KEYS.search(content):
        return None
    try:
        return json.loads(content)
    except ValueError as error:
        raise FlawlineError(f"{file} is not valid JSON ({error}). Repair it or write it again.") from error


def _parse_xml(file: Path, content: bytes) -> Any:
    """Return the root element in `content`, the bytes of `file`, or None for invalid XML without label tags."""
    content = content.lstrip()
    if not content:
        return etree.Element(EMPTY_FILE_TAG)
    try:
        root = etree.fromstring(content, _XML_PARSER)
    except etree.XMLSyntaxError as error:
        if not _XML_LABEL_TAGS.search(content):
            return None
        if "depth" in error.msg:
            raise RecursionError from error
        raise FlawlineError(
            f"{file} is not valid XML in the encoding that it declares, by default UTF-8 ({error.msg}). "
            "Repair it or save it again as UTF-8."
        ) from error
    entity = next(root.iter(etree.Entity), None) if b"&" in content else None
    if entity is not None and _XML_LABEL_TAGS.search(content):
        raise FlawlineError(f"{file} uses the XML entity {entity.text}, which is not expanded. Write its value.")
    return root


def get_tag(element: Any) -> str:
    """Return the tag of the XML `element` in lower case, without its namespace."""
    return _normalise_tag(element.tag)


@lru_cache(1024)
def _normalise_tag(tag: object) -> str:
    """Return `tag` in lower case, without its namespace."""
    return str(tag).rpartition("}")[2].lower()


def convert_element(element: Any) -> dict[str, Any]:
    """Return the attributes and children of the XML `element` by `get_tag` name.

    A child is its text if it has neither children nor attributes, else a dictionary with any text under "#text".
    Children with the same tag become a list.
    """
    fields: dict[str, Any] = dict(element.items())
    for child in element:
        tag = _normalise_tag(child.tag)
        value = convert_element(child) if len(child) or child.keys() else child.text or ""
        if tag not in fields:
            fields[tag] = value
        elif isinstance(fields[tag], list):
            fields[tag].append(value)
        else:
            fields[tag] = [fields[tag], value]
    if text := (element.text or "").strip():
        fields["#text"] = text
    return fields


def list_children(fields: dict[str, Any], tag: str) -> list[dict[str, Any]]:
    """Return the children of `fields`, a result of `convert_element`, that have `tag`. Each is a dictionary."""
    value = fields.get(tag)
    if value is None:
        return []
    if isinstance(value, dict):
        return [value]
    children = value if isinstance(value, list) else [value]
    return [child if isinstance(child, dict) else {"#text": child.strip()} for child in children]


def get_child(fields: dict[str, Any], tag: str) -> dict[str, Any]:
    """Return the first result of `list_children` for `fields` and `tag`, or an empty dictionary."""
    return next(iter(list_children(fields, tag)), {})


def get_text(fields: dict[str, Any], tag: str) -> str:
    """Return the stripped text of the first child of `fields` that has `tag`, or an empty string."""
    value = fields.get(tag, "")
    return value.strip() if isinstance(value, str) else str(get_child(fields, tag).get("#text", ""))


def is_flag_set(fields: dict[str, Any], tag: str) -> bool:
    """Return whether the child of `fields` that has `tag` holds a true value."""
    return get_text(fields, tag).lower() in ("1", "1.0", "true", "yes")
