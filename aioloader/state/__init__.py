"""A loader's saved position: its format, its earlier formats, and where an epoch starts."""
