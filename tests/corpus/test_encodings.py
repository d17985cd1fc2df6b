import unicodedata

import pytest

from bertpre.errors import UserError
from tests.helpers import ENGLISH, KOREAN, read

# Model-written.
JAPANESE = "島へ行く船は朝の七時に出ます。冬はまだ暗いので、客は待合室で待ちます。\n海が静かなら四十分で着きます。\n"
CHINESE = "去岛上的船早上七点出发。冬天这个时候天还很黑，乘客都在售票处里等。\n海面平静的时候，四十分钟就能到。\n"
FRENCH = (
    "Le bac pour l’île part à sept heures. En hiver, il fait très sombre et les élèves attendent.\n"
)
RUSSIAN = (
    "Паром на остров отходит в семь часов утра. Зимой в это время ещё темно, и люди ждут внутри.\n"
)
POLISH = "Prom na wyspę odpływa o siódmej. Zimą jest jeszcze ciemno, więc pasażerowie czekają w środku.\n"
HUNGARIAN = "A komp reggel hétkor indul a szigetre. Télen az első utasok még sötétben, a fűtött váróban ülnek.\n"


def written(tmp_path, content, **settings):
    (tmp_path / "f.txt").write_bytes(content)
    return read(tmp_path / "f.txt", **settings)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(
            (KOREAN, x)
            for x in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp949"]
        ),
        (KOREAN[:20], "euc_kr"),
        (ENGLISH, "utf-16-le"),
        (ENGLISH * 20 + KOREAN, "cp949"),
        (JAPANESE, "shift_jis"),
        (CHINESE, "gb18030"),
        (FRENCH, "cp1252"),
        (ENGLISH + "The café is “closed” – it’s late.\n", "cp1252"),
        (ENGLISH + "One café.\n", "cp1252"),
        (ENGLISH * 100 + FRENCH, "cp1252"),
        (JAPANESE.replace("\n", "") * 2 + "\n" + JAPANESE, "utf-16-le"),
        ("ブロックリストをダウンロードしています。\n", "cp932"),
        ("MZ세대가 좋아하는 영화입니다.\n", "cp949"),
        ("BMW verkauft schöne Autos für Männer.\n", "cp1252"),
        ("\x1b[31merror\x1b[0m: no disk\n" * 9, "ascii"),
        ("O nome é inválido.\n", "cp1252"),
        (HUNGARIAN, "cp1250"),
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (JAPANESE, "euc_jp"),
        (JAPANESE, "iso2022_jp"),
    ],
    ids=lambda value: value[:9],
)
def test_each_encoding_gives_the_corpus_of_its_utf8_twin(tmp_path, text, encoding):
    assert written(tmp_path, text.encode(encoding))[0] == written(tmp_path, text.encode())[0]


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (ENGLISH, "ascii", "utf-8"),
        (KOREAN, "utf-8-sig", "utf-8"),
        (KOREAN, "utf-16", "utf-16"),
        (KOREAN, "euc_kr", "cp949"),
        (JAPANESE, "shift_jis", "cp932"),
        (CHINESE, "gb2312", "gb18030"),
        ("Un café au lait.\n", "latin-1", "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_the_summary_names_the_encoding(tmp_path, text, encoding, name):
    assert written(tmp_path, text.encode(encoding))[1]["readings"][0]["as"]["encoding"] == name


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(("긍정", "부정"), "cp949"), (("はい", "いいえ"), "cp932"), (("20°C", "£5"), "cp1252")],
)
def test_two_labels_are_enough_to_tell_the_encoding(tmp_path, labels, encoding):
    text = "".join(f"{number},{labels[number % 2]}\n" for number in range(50))
    assert written(tmp_path, text.encode(encoding))[0] == written(tmp_path, text.encode())[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(KOREAN, "cp949"), (JAPANESE * 5, "cp932"), (CHINESE * 5, "gb18030"), (FRENCH * 5, "cp1252")],
    ids=lambda value: value[:7],
)
def test_a_damaged_line_in_a_legacy_encoding_costs_only_that_line(tmp_path, text, encoding):
    documents, facts = written(tmp_path, text.encode(encoding) + b"damaged \x81 here\n")
    assert facts["dropped"] == {"undecodable lines": 1}
    assert documents == written(tmp_path, text.encode())[0]


def test_an_unknown_encoding_is_asked_for_and_then_used(tmp_path):
    content = b"\xff\xfd\xfe\xff\xfc\xff\xfd\xfe\xff".rjust(10)
    with pytest.raises(UserError, match=r"f\.txt .*--encoding"):
        written(tmp_path, content)
    assert written(tmp_path, content, encoding="latin-1")[0] == [["ÿýþÿüÿýþÿ"]]


def test_decomposed_unicode_is_composed(tmp_path):
    decomposed = unicodedata.normalize("NFD", KOREAN + FRENCH).encode()
    assert written(tmp_path, decomposed)[0] == written(tmp_path, (KOREAN + FRENCH).encode())[0]
    assert written(tmp_path, "Cafe\u0301 \u1112\u1161\u11ab".encode())[0] == [["Caf\xe9 \ud55c"]]


@pytest.mark.parametrize("text", [ENGLISH, KOREAN], ids=["english", "korean"])
def test_one_bad_byte_is_skipped_and_counted(tmp_path, text):
    documents, facts = written(tmp_path, text.encode().replace(b". ", b".\xff ", 1))
    assert facts["dropped"] == {"undecodable bytes": 1}
    assert documents == written(tmp_path, text.encode())[0]


def test_a_file_that_changes_encoding_is_refused_with_the_line(tmp_path):
    first = KOREAN * 30
    with pytest.raises(UserError, match=f"undecodable lines, from line {first.count(chr(10)) + 1}"):
        written(tmp_path, first.encode() + first.encode("cp949"))


def test_text_that_was_garbled_earlier_gets_a_warning(tmp_path):
    facts = written(tmp_path, (FRENCH * 3).encode().decode("latin-1").encode())[1]
    assert any("garbled" in warning for warning in facts["warnings"])
