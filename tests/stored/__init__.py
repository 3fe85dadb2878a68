"""What each release stored, which every later one must open. Never rewrite an archive here.

`write` makes `schema-N.tar.xz`, and in `schema-N.json` what `describe` found in it then. The keys
in the archives were made for them, and guard nothing.
"""
