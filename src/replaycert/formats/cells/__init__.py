"""Users' files as cells.

A container gives rows, a row's field names choose its layout, and the layout makes the cell.
"""
