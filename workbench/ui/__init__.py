"""What a notebook shows: static displays of values, the explorer, and the tuning dashboard.

These call the public interface and draw what it gives. They hold no compiler logic.
"""
