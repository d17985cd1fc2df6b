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
THAI = "เรือไปเกาะออกเวลาเจ็ดโมงเช้า ในฤดูหนาวผู้โดยสารจะรออยู่ในห้องขายตั๋ว\n"
NOTICES = "".join(
    f"{n}번 버스는 오전 {n % 12}시에 떠난다.\n요금은 {n},500원이다.\n\n" for n in range(60)
)
TABLE = "id,text\r\n" + "".join(f'{n},"{n}. {FRENCH.strip()}"\r\n' for n in range(40))


def written(tmp_path, content, **settings):
    (tmp_path / "f.txt").write_bytes(content)
    return read(tmp_path / "f.txt", **settings)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((KOREAN, x) for x in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
        *((KOREAN, x) for x in ["cp949", "iso2022_kr"]),
        *((ENGLISH * 20 + KOREAN, x) for x in ["cp949", "iso2022_kr"]),
        *((JAPANESE, x) for x in ["shift_jis", "euc_jp", "iso2022_jp", "utf-16"]),
        *((RUSSIAN, x) for x in ["cp1251", "koi8_r"]),
        *((TABLE, x) for x in ["cp1252", "utf-16", "utf-8-sig"]),
        (NOTICES, "cp949"),
        (KOREAN * 40 + "똠방각하를 읽었다.\n", "cp949"),  # not EUC-KR, but only past the sample
        ("MZ세대가 좋아하는 영화입니다.\n" + KOREAN, "cp949"),  # opens as a Windows program does
        (ENGLISH, "utf-16-le"),
        (CHINESE, "gb18030"),
        (THAI, "cp874"),
        (FRENCH, "cp1252"),
        (ENGLISH * 100 + FRENCH, "cp1252"),
        ("\x1b[31merror\x1b[0m: no disk\n" * 9, "ascii"),
    ],
    ids=lambda value: value[:10],
)
def test_a_sure_encoding_gives_the_corpus_of_its_utf8_twin(tmp_path, text, encoding):
    assert written(tmp_path, text.encode(encoding))[0] == written(tmp_path, text.encode())[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((ENGLISH + "One café.\n", x) for x in ["cp1252", "mac_roman", "cp850"]),
        (ENGLISH * 100 + "One café.\n", "cp1252"),
        (FRENCH, "mac_roman"),
        (HUNGARIAN, "cp1250"),
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        ("".join(f"{n},{'20°C' if n % 2 else '£5'}\n" for n in range(50)), "cp1252"),
        (JAPANESE.replace("\n", "") * 2 + "\n" + JAPANESE, "utf-16-le"),
    ],
    ids=lambda value: value[:10],
)
def test_a_doubtful_encoding_is_asked_for_and_then_used(tmp_path, text, encoding):
    with pytest.raises(UserError, match=r"f\.txt .*--encoding"):
        written(tmp_path, text.encode(encoding))
    named = written(tmp_path, text.encode(encoding), encoding=encoding)
    assert named[0] == written(tmp_path, text.encode())[0]


def test_a_refusal_lists_the_best_guesses(tmp_path):
    with pytest.raises(UserError, match=r"best guesses are .*cp1250"):
        written(tmp_path, POLISH.encode("cp1250"))


def test_an_accent_past_the_search_is_counted_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.read.sources._SEARCH_BYTES", 1 << 16)
    facts = written(tmp_path, (ENGLISH * 30 + "One café.\n").encode("cp1252"))[1]
    assert facts["dropped"]["undecodable bytes"] == 1
    assert any("undecodable bytes" in warning for warning in facts["warnings"])


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (ENGLISH, "ascii", "utf-8"),
        (KOREAN, "utf-8-sig", "utf-8"),
        (KOREAN, "utf-16", "utf-16"),
        (KOREAN, "euc_kr", "cp949"),
        (JAPANESE, "shift_jis", "cp932"),
        (CHINESE, "gb2312", "gb18030"),
        (FRENCH.replace("’", "'"), "latin-1", "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_the_summary_names_the_encoding(tmp_path, text, encoding, name):
    assert written(tmp_path, text.encode(encoding))[1]["readings"][0]["as"]["encoding"] == name


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(KOREAN, "cp949"), (JAPANESE * 5, "cp932"), (CHINESE * 5, "gb18030"), (FRENCH * 5, "cp1252")],
    ids=lambda value: value[:7],
)
def test_a_damaged_legacy_file_needs_the_flag_and_loses_only_that_line(tmp_path, text, encoding):
    content = text.encode(encoding) + b"damaged \x81 here\n"
    with pytest.raises(UserError, match="--encoding"):
        written(tmp_path, content)
    documents, facts = written(tmp_path, content, encoding=encoding)
    assert facts["dropped"] == {"undecodable lines": 1}
    assert documents == written(tmp_path, text.encode())[0]


def test_decomposed_unicode_is_composed(tmp_path):
    decomposed = unicodedata.normalize("NFD", KOREAN + FRENCH).encode()
    assert written(tmp_path, decomposed)[0] == written(tmp_path, (KOREAN + FRENCH).encode())[0]
    assert written(tmp_path, "Cafe\u0301 \u1112\u1161\u11ab".encode())[0] == [["Caf\xe9 \ud55c"]]


@pytest.mark.parametrize(
    ("text", "settings"),
    [(KOREAN, {}), ("\ufeff" + ENGLISH, {}), (ENGLISH, {"encoding": "utf-8"})],
    ids=["korean", "marked", "named"],
)
def test_one_bad_byte_in_utf8_is_skipped_and_counted(tmp_path, text, settings):
    documents, facts = written(tmp_path, text.encode().replace(b". ", b".\xff ", 1), **settings)
    assert facts["dropped"] == {"undecodable bytes": 1}
    assert documents == written(tmp_path, text.encode())[0]


def test_a_file_that_changes_encoding_is_refused_with_the_line(tmp_path):
    first = KOREAN * 30
    with pytest.raises(UserError, match=f"undecodable lines, from line {first.count(chr(10)) + 1}"):
        written(tmp_path, first.encode() + first.encode("cp949"))


def test_text_that_was_garbled_earlier_gets_a_warning(tmp_path):
    facts = written(tmp_path, (FRENCH * 3).encode().decode("latin-1").encode())[1]
    assert any("garbled" in warning for warning in facts["warnings"])


def test_latin_9_is_not_taken_for_windows_1252(tmp_path):
    text = (FRENCH.replace("’", "'") * 5) + "Un œuf coûte 2 €.\n"
    with pytest.raises(UserError, match="--encoding"):
        written(tmp_path, text.encode("iso8859-15"))


def test_an_old_chardet_is_believed_only_about_a_byte_order_mark(tmp_path, monkeypatch):
    monkeypatch.setattr("chardet.__version__", "5.2.0")
    assert written(tmp_path, KOREAN.encode("utf-16"))[0] == written(tmp_path, KOREAN.encode())[0]
    with pytest.raises(UserError, match=r"f\.txt is not UTF-8.*--encoding, or install chardet"):
        written(tmp_path, KOREAN.encode("cp949"))
