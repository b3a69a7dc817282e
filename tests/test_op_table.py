import op_table


def test_the_table_is_what_the_specs_and_the_targets_say():
    assert op_table.PAGE.read_text(encoding="utf-8") == op_table.page(), (
        "run `make samples`, and commit what it changes"
    )
