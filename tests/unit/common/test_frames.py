import faulthandler

import pytest

from stoker.common import explain_stack


@pytest.mark.parametrize("folder", ["/model", "/modèle", "/模型/🙂"])
def test_the_users_line_is_found_whatever_its_folder_is_called(tmp_path, folder):
    names = {"faulthandler": faulthandler}
    source = "def größe(file):\n    eval('faulthandler.dump_traceback(file, all_threads=False)')"
    exec(compile(source, f"{folder}/inference.py", "exec"), names)
    with (tmp_path / "dump").open("w") as file:
        names["größe"](file)
    where = explain_stack((tmp_path / "dump").read_text(), folder)["where"]
    assert where == "inference.py:2 in größe"
