from aioloader.formats.base import Parser


class TfRecordParser(Parser):
    pass
