"""From a source's files, as people save them, to records."""
