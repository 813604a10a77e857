"""HTML and SVG as a tree of elements, so that no text can turn into markup."""

from xml.etree.ElementTree import Element, tostring


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """In an attribute's name, `_` stands for `-`, and a final one is dropped."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), str(value))
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def document(root: Element) -> str:
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"
