from xml.etree import ElementTree

import numpy as np

import tensorhold as th

MARKUP = "<script>alert('&')</script>"


def rows(shown):
    table = ElementTree.fromstring(shown._repr_html_())
    assert {element.tag for element in table.iter()} <= {"table", "caption", "tr", "th", "td"}
    return table.findtext("caption"), [[cell.text for cell in row] for row in table.iter("tr")]


def test_a_tensor_shows_its_spec_with_its_name_and_metadata_as_text(local_store):
    tensor = local_store.create(MARKUP, (2, 5), layout="NC4c", metadata={"<b>": MARKUP + "\u202e"})
    caption, facts = rows(tensor)
    assert caption == f"Tensor {MARKUP}"
    assert dict(facts).items() >= {"shape": "2x5", "stored as": "2x2x4", "<b>": MARKUP + "\\u202e"}.items()
    assert rows(tensor.reorder("CN").diff)[0] == "Tensor (unnamed).diff"


def test_a_store_shows_its_first_tensors_and_counts_the_rest(host_store):
    host_store.put_many({f"{MARKUP}{number:02}": np.zeros((2, 3), "u1") for number in range(60)})
    caption, table = rows(host_store)
    assert "60 tensors" in caption
    assert table[1][:5] == [f"{MARKUP}00", "2x3", "uint8", "-", "6 B"]
    assert table[51:] == [["and 10 more"]]


def test_a_closed_store_says_so_and_does_not_raise(local_store):
    with th.connect(local_store.address) as store:
        pass
    assert "closed" in rows(store)[0]
