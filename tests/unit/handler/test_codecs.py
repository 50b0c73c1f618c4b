"""Bodies as people save them give the clean value, or a refusal that says where the fault is."""

import io
import json
import struct
import tracemalloc
import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from PIL import Image, ImageOps

from stoker_handler import BadInput, NotAcceptable, UnsupportedMediaType
from stoker_handler._codecs import arrays, csv_, csv_numbers, forms, images, json_
from stoker_handler._codecs.replies import write_reply
from stoker_handler._codecs.text import read_text
from tests.harness import PHOTO
from tests.local_handler import CSV, JSON, JSON_LINES, NPY, multipart, npy

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
TABLES = arrays_of.arrays(
    np.float64,
    arrays_of.array_shapes(min_dims=2, max_dims=2, min_side=2),
    elements=st.floats(allow_nan=False, allow_infinity=False),
)
SHAPES = arrays_of.array_shapes(min_dims=0)


def read_form(body, content_type):
    return forms.by_name(forms.form_fields(body, content_type))


def numbers(body, content_type=CSV):
    return csv_numbers.read_numbers(body, content_type).tolist()


def lines(body):
    return json_.read_json_lines(body, None).records


def saved(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


# Properties.


@given(VALUES, ENCODINGS, LINE_ENDS)
def test_json_reads_the_same_in_any_encoding(value, encoding, end):
    text = json.dumps([value], indent=1, ensure_ascii=False).replace("\n", end)
    assert json_.read_json(text.encode(encoding)) == [value]


@given(st.lists(VALUES, min_size=1, max_size=5), ENCODINGS, LINE_ENDS, st.booleans())
def test_json_lines_keep_their_records_and_their_order(values, encoding, end, has_gaps):
    text = (end * (1 + has_gaps)).join(json.dumps(value, ensure_ascii=False) for value in values)
    assert lines((text + end).encode(encoding)) == values
    assert lines(write_reply(values, JSON_LINES)[0]) == values


@given(TABLES, ENCODINGS, LINE_ENDS, st.sampled_from(",;\t"), st.booleans(), st.booleans())
def test_csv_reads_the_same_however_it_was_saved(table, encoding, end, mark, header, quoted):
    rows = [[f"name {n}" for n in range(table.shape[1])]] * header
    rows += [[repr(n).replace(".", "," if mark == ";" else ".") for n in r] for r in table.tolist()]
    text = end.join(mark.join(f'"{f}"' if quoted else f for f in row) for row in rows)
    assert numbers((text + end * 2).encode(encoding)) == table.tolist()


@given(TABLES)
def test_csv_is_written_without_loss_and_a_line_a_row(table):
    assert numbers(write_reply(table, CSV)[0]) == table.tolist()


@given(
    arrays_of.arrays(arrays_of.integer_dtypes() | arrays_of.floating_dtypes(), SHAPES),
    st.sampled_from("CF"),
)
def test_npy_keeps_values_in_any_byte_order_and_layout(array, order):
    tensor = arrays.to_tensor(arrays.read_npy(bytearray(npy(np.asarray(array, order=order)))))
    back = np.load(io.BytesIO(write_reply(tensor, NPY)[0]))
    np.testing.assert_array_equal(back, array)
    assert (back.shape, back.dtype) == (array.shape, array.dtype.newbyteorder("="))


@given(st.dictionaries(st.text(min_size=1), arrays_of.arrays(np.int32, SHAPES), min_size=1))
def test_safetensors_keep_names_and_values(named):
    back = arrays.read_safetensors(write_reply(named, "application/x-safetensors")[0])
    assert {k: v.tolist() for k, v in back.items()} == {k: v.tolist() for k, v in named.items()}


@given(st.dictionaries(st.from_regex(r"[a-z]+", fullmatch=True), st.binary(), min_size=1))
def test_multipart_fields_keep_their_bytes(fields):
    read = read_form(*multipart(**fields))
    assert {name: field.value for name, field in read.items()} == fields


@pytest.mark.parametrize("value", [b"1", (b"1", CSV)], ids=["field", "file"])
def test_a_multipart_field_with_no_name_is_refused(value):
    body, content_type = multipart(a=value)
    with pytest.raises(BadInput, match="has no name"):
        read_form(body.replace(b'; name="a"', b""), content_type)


@pytest.mark.parametrize(
    ("read", "sound"),
    [
        (json_.read_json, b'{"a": [1, 2.5, "x"]}'),
        (lines, b'[1, 2]\n{"a": null}\n'),
        (numbers, b'a;b\n"1,5";2\n3;4\n'),
        (
            lambda body: [*csv_.read_table(body, CSV)[1]],
            b'a,b\n"x\ny",z\n',
        ),
        (arrays.read_npy, npy(np.eye(2))),
        (arrays.read_safetensors, arrays.write_safetensors(torch.eye(2))),
        (images.read_image, saved(Image.new("RGB", (4, 4)))),
        (images.read_image, saved(Image.new("RGB", (4, 4)), "JPEG")),
        (lambda body: read_form(body, multipart()[1]), multipart(a=b"1", b=(b"2", CSV))[0]),
    ],
    ids=["json", "lines", "numbers", "table", "npy", "safetensors", "png", "jpeg", "form"],
)
@given(data=st.data())
def test_a_damaged_body_raises_nothing_but_bad_input(read, sound, data):
    read(bytearray(sound))
    start = data.draw(st.integers(0, len(sound)))
    end = data.draw(st.integers(start, min(len(sound), start + 4)) | st.just(len(sound)))
    with suppress(BadInput):
        read(bytearray(sound[:start] + data.draw(st.binary(max_size=4)) + sound[end:]))


# Text.


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"1,2,3", [[1, 2, 3]]),
        (b"7", [[7]]),
        (b"1\n2\n", [[1], [2]]),
        (b"1,2.5\n3,4.5", [[1, 2.5], [3, 4.5]]),
        (b" 1 , 2 \n\n,\n3, 4", [[1, 2], [3, 4]]),
        (b"# from numpy.savetxt\n1e0,2", [[1, 2]]),
        (b"sep=;\r\n1;2", [[1, 2]]),
        (b"x1,x2\n1,2", [[1, 2]]),
        ("Größe,Цена\n1,2".encode("cp1251", "replace"), [[1, 2]]),
        (b"a,b,\n1,2,", [[1, 2]]),
        (b"1.234;5.5", [[1.234, 5.5]]),
        (b"1,234;5", [[1.234, 5]]),
        (b"1,234\t0,567", [[1.234, 0.567]]),
        (b"0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_csv_gives_rows_by_columns(body, expected):
    assert numbers(body) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"1,2\n\n3", "Line 3 has 1 fields, but line 1 has 2"),
        (b"1,2\n3,", "Line 2, column 2: the field is empty"),
        (b"1,oops\n3,4", "Line 1, column 2: 'oops' is not a number"),
        (b"NA,NA\n3,4", "Line 1, column 1: 'NA'"),
        (b"12kg\n3", "Line 1, column 1: '12kg'"),
        (b"$12\n3", "Line 1, column 1"),
        (b"#DIV/0!,1\n3,4", "Line 1, column 1"),
        (b"#NUM!,1\n3,4", "Line 1, column 1"),
        (b"1_0,2", "'1_0' is not a number"),
        (b'"1,234",5', "'1,234' is not a number"),
        (b"1.234,5;2", "decimal mark is unclear"),
        (b"7;8\n1.200;14.000", "Line 2: '1.200' may be a decimal or thousands"),
        (b"1,200\t7", "Line 1: '1,200' may be a decimal or thousands"),
        (b'a\n1\n""\n2', "Line 3, column 1: the field is empty"),
        (b"0,1,2\n1.5,2,3.5", "header=present"),
        (b",a,b\n0,1,2", "may be a row index"),
        (b"0,1\n0.5,0.7", "header=present"),
        (b"a,b", "no row follows"),
        (b"1,2\n\xff,4", "Line 2, column 1: .* is not a number"),
        (b"#12,2\n3,4", "Line 1, column 1"),
        (b"1,2,\n3,4,", "Line 1, column 3: the field is empty"),
        (b"", "there are none"),
    ],
)
def test_doubtful_csv_is_refused_with_its_line(body, message):
    with pytest.raises(BadInput, match=message):
        numbers(body)


def test_the_header_parameter_settles_a_doubtful_first_row():
    assert numbers(b"0,1\n0.5,0.7", "text/csv; Header=Present") == [[0.5, 0.7]]
    assert numbers(b"0,1\n0.5,0.7", "text/csv; header=absent") == [[0, 1], [0.5, 0.7]]


def test_a_declared_charset_is_used_and_an_unknown_one_refused():
    assert json_.read_json('"Ã©"'.encode("latin-1"), f"{JSON}; Charset=ISO-8859-1") == "Ã©"
    with pytest.raises(UnsupportedMediaType, match="punycode"):
        json_.read_json(b"1", f"{JSON}; charset=punycode")


def test_json_faults_name_their_line():
    with pytest.raises(BadInput, match="Line 3, column 5"):
        lines(b"[1]\n\n[1, oops]\n")
    with pytest.raises(BadInput, match=r"Line 2.*send application/jsonlines"):
        json_.read_json(b"[1]\n[2]")


def test_nesting_is_limited_but_brackets_in_strings_are_not_nesting():
    assert json_.read_json(b"[" * 100 + b"]" * 100)
    assert json_.read_json(json.dumps(["\\", '"' + "[" * 200]).encode())[1].endswith("[")
    for depth in (101, 1_000_000):
        with pytest.raises(BadInput, match="more than 100 deep"):
            json_.read_json(b'{"a":' * depth + b"1" + b"}" * depth)


@pytest.mark.parametrize("value", [[1, None], [1, "2"], [[1], [1, 2]], [], [1e39], [1, {}]])
def test_lists_that_are_not_tensors_are_not_made_into_one(value):
    with pytest.raises(BadInput):
        arrays.to_float32(value)


@pytest.mark.parametrize("last", ["3,4", "3,oops", "3", "", "3,1_0", "# note"])
def test_a_long_csv_is_read_as_a_short_one_is(last):
    def outcome(rows):
        try:
            return numbers(b"a,b\n" + b"1,2.5\n" * rows + f"{last}\n5,6".encode())[rows - 1 :]
        except BadInput as refusal:
            return str(refusal).replace(str(rows + 2), "N", 1)

    assert outcome(50_000) == outcome(2)


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (
            lambda body: csv_numbers.read_numbers(body, CSV),
            b"1\n" * 200_000,
        ),
        (
            lambda body: csv_numbers.read_numbers(body, CSV),
            b"1;2\n" * 50_000,
        ),
        (numbers, b"1" * 200_000 + b"x,2"),
        (
            lambda b: arrays.to_float32(json_.read_json(b)),
            json.dumps([[1]] * 500 + [["a" * 60_000]]).encode(),
        ),
    ],
    ids=["lines", "semicolons", "digits", "text among numbers"],
)
def test_memory_stays_in_proportion_to_the_body(read, body):
    tracemalloc.start()
    with suppress(BadInput):
        read(body)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 25 * len(body)


# Arrays.


def test_npy_pickles_are_neither_read_nor_written():
    with pytest.raises(BadInput, match="pickled"):
        arrays.read_npy(npy(np.array([{"a": 1}]), allow_pickle=True))
    with pytest.raises(NotAcceptable, match="does not fit application/x-npy"):
        write_reply({"a": 1}, NPY)


def test_a_declared_size_must_match_the_bytes_that_were_sent():
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(BadInput, match="4000000000000 bytes, but 4 follow"):
        arrays.read_npy(stream.getvalue() + bytes(4))
    head = b'{"x":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}'
    with pytest.raises(BadInput, match="safetensors"):
        arrays.read_safetensors(struct.pack("<Q", len(head)) + head)


# Images.


@pytest.fixture(scope="module")
def photo():
    return Image.open(PHOTO).convert("RGB").resize((60, 40))


def test_exif_rotation_is_applied(photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = photo.transpose(Image.Transpose.ROTATE_90)
    assert images.read_image(saved(sideways, exif=exif)).tobytes() == photo.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_every_orientation_is_turned_as_pillow_turns_it(photo, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    body = saved(photo, format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(body)))
    assert images.read_image(body).tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["AVIF", "JPEG2000", "PPM", "TGA", "QOI", "PCX"])
def test_whatever_pillow_decodes_is_read(photo, format):
    if format not in Image.registered_extensions().values() or format not in Image.SAVE:
        pytest.skip(f"This Pillow cannot write {format}")
    assert images.read_image(saved(photo, format)).size == photo.size


def test_a_plug_ins_format_is_read_but_none_that_needs_another_program(photo, monkeypatch):
    Image.init()
    monkeypatch.setattr(Image, "ID", [*Image.ID])
    monkeypatch.setattr(Image, "OPEN", {**Image.OPEN})
    Image.register_open("MINE", lambda file, name: photo.copy(), lambda head: head == b"mine")
    assert images.read_image(b"mine").tobytes() == photo.tobytes()
    with pytest.raises(BadInput, match="not an image"):
        images.read_image(saved(photo, "EPS"))


def chunk(kind, data, crc_error=0):
    crc = struct.pack(">I", zlib.crc32(kind + data) ^ crc_error)
    return struct.pack(">I", len(data)) + kind + data + crc


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("format", "metadata"),
    [
        ("PNG", chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(2**22)))),
        ("PNG", chunk(b"tEXt", b"k\0v", crc_error=1)),
        ("PNG", chunk(b"eXIf", b"not EXIF")),
        ("PNG", chunk(b"pHYs", b"1")),
        ("PNG", chunk(b"tEXt", b"transparency\0no colour")),
        ("JPEG", segment(0xE1, b"Exif\0\0not EXIF")),
        ("JPEG", segment(0xE0, b"JFIF")),
        ("JPEG", segment(0xE2, b"ICC_PROFILE\0")),
    ],
    ids=range(8),
)
def test_odd_metadata_does_not_spoil_sound_pixels(photo, format, metadata):
    body, at = saved(photo, format), 33 if format == "PNG" else 2
    odd = bytearray(body[:at] + metadata + body[at:])
    assert images.read_image(odd).tobytes() == images.read_image(body).tobytes()


def test_an_image_of_many_strips_becomes_the_same_tensor(photo):
    large = photo.resize((1500, 1001))
    expected = torch.from_numpy(np.array(large)).permute(2, 0, 1)[None] / 255
    assert torch.equal(images.image_to_tensor(large), expected)


def test_partial_transparency_is_laid_on_white(photo):
    image = photo.convert("RGBA")
    image.putalpha(photo.convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert images.read_image(saved(image)).tobytes() == expected.convert("RGB").tobytes()


def test_greyscale_of_8_and_16_bits_gives_the_same_rgb(photo):
    grey = photo.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for image in (grey, deep, grey.convert("LA"), grey.convert("P")):
        assert images.read_image(saved(image)).tobytes() == grey.convert("RGB").tobytes()


def test_what_is_transparent_becomes_white(photo):
    image = photo.convert("RGBA")
    image.putpixel((0, 0), (9, 9, 9, 0))
    read = images.read_image(saved(image))
    assert (read.getpixel((0, 0)), read.getpixel((1, 0))) == ((255,) * 3, photo.getpixel((1, 0)))


@pytest.mark.parametrize("side", [8001, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    png = saved(Image.new("L", (1, 1)))
    head = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(BadInput, match="more than 64,000,000 pixels"):
        images.read_image(png[:12] + head + struct.pack(">I", zlib.crc32(head)) + png[33:])


def test_half_an_image_or_several_are_refused(photo):
    with pytest.raises(BadInput, match="cut short"):
        images.read_image(PHOTO.read_bytes()[:9000])
    with pytest.raises(BadInput, match="several frames"):
        images.read_image(saved(photo, "TIFF", save_all=True, append_images=[photo]))


def test_a_tensor_is_written_as_an_image(photo):
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] / 255
    body, media_type = write_reply(pixels, "image/*")
    assert (media_type, images.read_image(body).tobytes()) == ("image/png", photo.tobytes())


# Replies.


@pytest.mark.parametrize(
    ("result", "accept"),
    [
        (torch.full((8, 8), 100.0), "image/png"),
        (torch.full((8, 8), -1.0), "image/png"),
        (["cat", "horse"], "application/octet-stream"),
    ],
)
def test_a_result_is_refused_rather_than_garbled(result, accept):
    with pytest.raises(NotAcceptable, match=f"does not fit {accept}"):
        write_reply(result, accept)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", JSON),
        ("TEXT/CSV; charset=utf-8", CSV),
        ("text/html, text/*;q=0.8", CSV),
        ("application/json;q=0.1, application/x-npy", NPY),
        ("text/csv, application/json", CSV),
        ("*/*, application/x-npy, text/csv", NPY),
        ("application/json;q=0, text/csv;q=0.1", CSV),
        ("image/png, application/json;q=0.5", JSON),
    ],
)
def test_accept_chooses_among_the_types_that_fit(accept, expected):
    assert write_reply(torch.ones(3), accept)[1] == expected


def test_json_keeps_nan_and_the_toolkits_spacing():
    assert json_.write_json(torch.tensor([[1, 2]])) == b"[[1, 2]]"
    assert json_.write_json(torch.tensor([torch.nan, 1], dtype=torch.bfloat16)) == b"[NaN, 1.0]"


def test_named_outputs_are_split_into_a_line_for_each_record():
    prediction = {"label": torch.tensor([3, 4]), "box": torch.tensor([[1], [2]])}
    assert lines(write_reply(prediction, JSON_LINES)[0]) == [
        {"label": 3, "box": [1]},
        {"label": 4, "box": [2]},
    ]
    assert write_reply(prediction, CSV)[0] == b"label,box\n3,[1]\n4,[2]\n"
    assert write_reply(torch.tensor([1, 2]), CSV, record_count=1)[0] == b"1,2\n"


@pytest.mark.parametrize(
    ("body", "charset", "text"),
    [
        (b"a\0bc", "utf-8", "a\0bc"),
        ("é1".encode("latin-1"), "latin-1", "é1"),
        ("é1".encode("utf-8-sig"), "utf-8", "é1"),
        ("é1".encode("utf-16"), "utf-8", "é1"),
        ("é1".encode("utf-16-be"), "utf-16", "é1"),
        ("é1".encode("utf-16-le"), None, "é1"),
        ("é1".encode("utf-32"), None, "é1"),
    ],
)
def test_a_declared_charset_is_believed_unless_a_mark_says_otherwise(body, charset, text):
    assert read_text(body, f"text/plain; charset={charset}" if charset else None) == text
