from aioloader.formats.base import Parser


class MdsParser(Parser):
    pass
