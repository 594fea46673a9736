"""A `DataLoader` that release 0.1.0 pickled names this class, and could not be loaded without it."""


class Record:
    pass
