"""The request and response models of the services, which are also the API's wire format.

Attribute names are internal. A field's public name is its alias if it has one. Class and field
docstrings are published in docs/reference.md, so they use the public names.
"""
