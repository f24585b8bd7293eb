"""Writes the generated sections of the manual: `python -m docgen`.

A section stands between `<!-- generated: NAME -->` and `<!-- end -->`, in any page under docs/.
"""
