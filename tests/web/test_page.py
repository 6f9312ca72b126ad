"""What the page refuses, and what it does with labels, over real connections to a real server."""

import csv
import json
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
from helpers import class_folders, command_in_background, picture, wait_until
from page_client import APP_OPTIONS, Client

from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.web.guard import MAX_UPLOAD_BYTES


@pytest.fixture
def client():
    with command_in_background("app", *APP_OPTIONS, log="app.log"):
        yield Client.of("app.log")


def chosen(client, data):
    """Choose some data, wait for its account, and return the address of that."""
    address = client.post("/datasets", path=Path(data).resolve()).location
    wait_until(lambda: 'data-live="running"' not in client.get(address).text)
    return address


def test_only_its_own_pages_with_the_token_are_answered(client, photos):
    choose = f"path={photos}"
    refused = [
        ("GET", "/", {"Cookie": None}),
        ("GET", "/?token=wrong", {"Cookie": None}),
        ("GET", "/static/app.js", {"Cookie": f"dinov2_win_{client.port}=é"}),
        ("GET", "/", {"Host": f"example.com:{client.port}", "Origin": None}),
        ("GET", "/", {"Origin": "http://example.com"}),
        ("POST", "/datasets", {"Cookie": None}),
        ("POST", "/datasets", {"Origin": "http://127.0.0.1:1"}),
        ("POST", "/datasets", {"Origin": "null"}),
        ("POST", "/datasets", {"Origin": None}),
    ]
    assert [client.send(method, target, choose, headers).status for method, target, headers in refused] == [403] * 9
    assert not list(Path("work").glob("*/project.json"))
    assert client.send("GET", "/", headers={"Origin": None}).status == 200
    assert client.send("POST", "/datasets", choose).status == 303


def test_files_outside_the_chosen_folders_are_refused(client):
    data = class_folders(Path("data").resolve(), {"red": 3, "blue": 3})
    for secret in ("secret.png", "data-2/secret.png"):
        Path(secret).parent.mkdir(exist_ok=True)
        picture(0).save(secret)
    (data / "link.png").symlink_to(Path("secret.png").resolve())
    address = chosen(client, data)
    assert client.get(f"{address}picture", path=data / "red/0.jpg").status == 200
    outside = [data.parent / "secret.png", data / "../secret.png", data / "link.png", "data-2/secret.png", f"{data}/\0"]
    assert {client.get(f"{address}picture", path=path).status for path in outside} == {403}
    assert {client.get(f"{address}files/{name}").status for name in ("../.token", "..%2F.token", "a/../../.token")} == {
        403
    }


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(client):
    with socket.create_connection(("127.0.0.1", int(client.port)), timeout=30) as connection:
        headers = client.headers | {"Host": f"127.0.0.1:{client.port}", "Content-Length": MAX_UPLOAD_BYTES + 1}
        lines = ["POST /jobs/1/predict HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode())
        assert b" 413 " in connection.recv(100)


def test_labels_stay_text_and_go_to_a_table_of_our_own(client):
    data = class_folders(Path("data").resolve(), {"red": 3, "blue": 3})
    (data / "red").rename(data / "<script>alert(1)<")
    before = {path: path.read_bytes() for path in data.rglob("*.jpg")}
    address = chosen(client, data)
    blue = [str(data / f"blue/{number}.jpg") for number in range(3)]
    client.post(f"{address}labels", image=blue[0], choice="new", new_label="=1+1")
    client.post(f"{address}labels", image=blue[1], label='"><script>')
    client.post(f"{address}labels", image=blue[2], choice="leave out")
    assert client.post(f"{address}labels", image="/elsewhere.jpg", label="a").status == 400

    page = client.get(address).text
    assert "<script>" not in page
    assert "&lt;script&gt;alert(1)" in page and ">=1+1<" in page
    (table,) = Path("work").glob("*/labels.csv")
    assert [row["label"] for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())][:1] == ["'=1+1"]
    assert open_dataset(str(table)).classes == ['"><script>', "=1+1"]
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == before

    # A spreadsheet may save it in its own way.
    table.write_text(table.read_text("utf-8-sig").replace(",", ";").replace("'=1+1", "grün"), "cp1252")
    assert "grün (1)" in client.get(address).text


def test_an_ambiguous_table_is_settled_on_the_page(client, photos):
    shutil.copytree(photos / "red", "data")
    rows = [f"{number}.jpg,{'ab'[number % 2]},{'xy'[number // 5]}" for number in range(9)]
    Path("data/table.csv").write_text("\n".join(["file,shape,color", *rows]))
    address = chosen(client, "data/table.csv")
    assert "--label-column" in client.get(address).text.partition("It has failed")[2].partition("</div>")[0]
    client.post(f"{address}describe", label_column="color")
    wait_until(lambda: "x (5)" in client.get(address).text)


def test_a_fit_that_asks_for_its_task_is_tried_again_with_the_answer(client, photos, finished_run):
    shutil.copytree(photos / "red", "data")
    address = chosen(client, "data")
    client.post(f"{address}labels", all_labeled="", label="2")
    for grade in (3, 4):
        client.post(
            f"{address}labels", image=[Path(f"data/{own}.jpg").resolve() for own in (grade, grade + 2)], label=grade
        )
    first = client.post(f"{address}fit", weights=finished_run, title="").location
    wait_until(lambda: "Pass --task classify or --task regress" in client.get(first).text)

    client.post(f"{address}describe", task="regress", settings="evaluation.image_size=8")
    wait_until(lambda: "3 (2)" in client.get(address).text)
    second = client.post(f"{first}/repeat").location
    wait_until(lambda: 'data-live="running"' not in client.get(second).text)
    results = json.loads(next(Path("work").glob("*/models/*/results.json")).read_bytes())
    assert results["task"] == "regress"
    assert "at 8 pixels" in results["verdict"][0]


def test_the_images_of_an_archive_have_thumbnails(client, photos):
    with zipfile.ZipFile("data.zip", "w") as archive:
        for path in photos.rglob("*.jpg"):
            archive.write(path, path.relative_to(photos))
    address = chosen(client, "data.zip")
    member = Path("data.zip/red/0.jpg").resolve()
    assert f'value="{member}"' in client.get(address, label="red").text
    assert client.get(f"{address}picture", path=member).status == 200
