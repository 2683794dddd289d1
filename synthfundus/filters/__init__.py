"""Per-image filters, their calibration, and the FID gate for a whole set.

To add a filter, subclass `base.Filter` in a new module and list the class in `registry.FILTERS`.
"""
