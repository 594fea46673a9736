"""Storage and formats put together: from files to records."""
