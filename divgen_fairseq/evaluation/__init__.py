"""Reading and aligning system outputs, comparing their scores, and selecting a system."""
