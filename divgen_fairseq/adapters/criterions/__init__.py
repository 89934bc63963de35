"""The ITF, RRM and unlikelihood criteria. Every module in this package is imported, and so registered."""
