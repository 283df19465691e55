from batchwell_service.preview.contact_sheet import _fitted


def test_a_title_that_is_cut_says_so():
    assert _fitted("row 3: cat.jpg") == "row 3: cat.jpg"
    cut = _fitted("a long caption " * 6)
    assert cut.startswith("a long caption a") and cut.endswith("...") and len(cut) < 60
