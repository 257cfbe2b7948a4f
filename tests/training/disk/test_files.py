from fournee.training.disk.files import set_aside


def test_what_is_set_aside_never_replaces_what_was_set_aside_before(tmp_path):
    places = []
    for text in ("first", "second"):
        (tmp_path / "notes.txt").write_text(text)
        places.append(set_aside(tmp_path / "notes.txt", tmp_path / "kept"))
    assert [place.read_text() for place in places] == ["first", "second"]
    assert not (tmp_path / "notes.txt").exists()
