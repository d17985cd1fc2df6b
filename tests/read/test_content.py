"""Text that is not prose. The samples are random or model-written."""

import gzip
import tomllib

import numpy as np
import pytest
import tokenizers

from bertpre.config import ReadingConfig
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.plan.pretraining import plan_pretraining
from bertpre.read.content import content_of
from bertpre.read.tables import Table
from bertpre.run import Run
from bertpre.vocab.files import read_tokenizer, write_tokenizer
from tests.helpers import ENGLISH, KOREAN, examples, read, succeeds


def letters(alphabet, count, length, seed=0):
    chosen = np.random.default_rng(seed).choice(list(alphabet), (count, length))
    return ["".join(row) for row in chosen]


def fasta(records, width=60):
    return "".join(
        f">r{number} made up\n" + "".join(f"{x[i : i + width]}\n" for i in range(0, len(x), width))
        for number, x in enumerate(records)
    )


READS = letters("ACGT", 200, 70)
MOLECULES = ["CC(=O)Oc1ccccc1C(=O)O", "C[C@H](N)C(=O)[O-]", "Clc1ccc(Br)cc1", "C1CCOC1"]
LOG = [
    f"2031-05-06 10:11:{n:02},120 INFO pool: Job {n} ended. Next is job {n + 1}" for n in range(40)
]


@pytest.mark.parametrize(
    ("lines", "content"),
    [
        (READS, "DNA or RNA"),
        (letters("acguACGUN", 5, 30), "DNA or RNA"),
        (letters("ACDEFGHIKLMNPQRSTVWY", 20, 9), "proteins"),
        (MOLECULES, "SMILES"),
        (letters("0123456789abcdef", 9, 40), "sequences"),
        (LOG, "logs"),
        (ENGLISH.splitlines(), ""),
        (KOREAN.splitlines(), ""),
        ([f"[10:{n % 60:02}:07] Ann: {x}" for n, x in enumerate(ENGLISH.split(". ")[:40])], ""),
        (["今天早上港口起了大雾所以第一班渡轮推迟了两个小时才出发乘客们都在候船室里等着"] * 9, ""),
        (["けさは港に霧が出たので最初のフェリーは二時間おくれて出発しました"] * 9, ""),
        (["เช้านี้มีหมอกที่ท่าเรือเรือเที่ยวแรกจึงออกช้าไปสองชั่วโมง"] * 9, ""),
        (["HARBOUR", "FERRYBOAT", "MORNING", "PASSENGER"] * 9, ""),
        (["cat", "tag", "act"] * 9, ""),
        ([f"https://example.org/news/2031/the-ferry-is-late-{n}" for n in range(40)], ""),
        ([f"CB-{n}" for n in range(1000, 1040)], ""),
        ([f"CC-OS-{n}" for n in range(40)], ""),
        ([f"10:11:12 {x}" for x in letters("今天早上港口起了大雾", 40, 12)], ""),
    ],
)
def test_the_content_is_recognised(lines, content):
    assert content_of(lines) == content


def test_a_fasta_record_is_a_document_without_its_header_and_a_row_of_a_table(tmp_path):
    text = "; made up\n" + fasta([*READS[:3], ""], 25).replace("\n>", "\n\n>")
    (path := tmp_path / "reads").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    documents, facts = read(path)
    assert documents == [[x] for x in READS[:3]]
    assert (facts["dropped"], facts["warnings"]) == ({"records with no sequence": 1}, [])
    rows = Table.open(path, ReadingConfig(), "input_file").rows
    assert rows == [{"id": f"r{n}", "text": x} for n, x in enumerate([*READS[:3], ""])]


def test_a_quoted_message_is_not_fasta(tmp_path):
    (path := tmp_path / "a.txt").write_text("> Is the ferry late?\nAbsolutely.\n")
    assert read(path)[0] == [["> Is the ferry late?", "Absolutely."]]
    path.write_text("".join(f"> Boat {n} is late.\n" for n in range(9)) + "OK\n")
    assert len(read(path)[0][0]) == 10
    path.write_text("ACGT\n>r0\nACGT\n")
    with pytest.raises(UserError, match="line 1: a FASTA record must open with"):
        read(path, input_format="fasta")


def test_short_lines_of_lower_case_proteins_are_fasta_and_fastq_is_refused(tmp_path):
    proteins = letters("acdefghiklmnpqrstvwy", 9, 64)
    (path := tmp_path / "a").write_text(fasta(proteins))
    assert read(path)[0] == [[x] for x in proteins]
    path.write_text("".join(f"@r{n}\n{x}\n+\n{'I' * len(x)}\n" for n, x in enumerate(READS)))
    with pytest.raises(UserError, match="is FASTQ"):
        read(path)


def test_two_sequences_of_a_row_are_two_documents(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n{},{}\n{},{}\n".format(*READS))
    documents, facts = read(path, text_column="a,b")
    assert (documents, facts["content"]) == ([[x] for x in READS[:4]], "DNA or RNA")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(MOLECULES)),
        ("a.smi", "".join(f"{x} some acid\n" for x in MOLECULES)),
        ("a.csv", "name,smiles\n" + "".join(f"acid,{x}\n" for x in MOLECULES)),
    ],
)
def test_each_molecule_is_a_document(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    documents, facts = read(tmp_path / name)
    assert (documents, facts["content"]) == ([[x] for x in MOLECULES], "SMILES")


def test_a_line_of_a_log_is_not_split_unless_it_is_called_a_paragraph(tmp_path):
    (path := tmp_path / "a.log").write_text("\n".join(LOG))
    assert read(path)[0] == [LOG]
    assert len(read(path, line_layout="paragraph")[0][0]) == 2 * len(LOG)


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ([READS, ["Made up."]], {}, ("mlm", "char", True)),
        ([MOLECULES], {}, ("mlm", "char", False)),
        ([LOG], {}, ("mlm", "unigram", False)),
        ([READS], {"vocab_size": 400, "objective": "mlm_nsp"}, ("mlm_nsp", "unigram", True)),
        ([READS, ENGLISH.splitlines()], {}, ("mlm_nsp", "unigram", False)),
    ],
)
def test_the_defaults_follow_the_content(tmp_path, files, given, expected):
    for number, lines in enumerate(files):
        (tmp_path / f"{number}.txt").write_text("\n".join(lines), "utf-8")
    plan = plan_pretraining(Run(tmp_path / "run"), {"input_file": tmp_path / "*.txt", **given})
    vocab = plan.config.vocab
    assert (plan.config.examples.objective, vocab.vocab_type, vocab.do_lower_case) == expected


@pytest.mark.parametrize("flags", [{}, {"vocab_size": 300, "vocab_sample_characters": 20_000}])
def test_a_chromosome_is_stored_whole_with_nothing_between_its_letters(tmp_path, flags):
    (chromosome,) = letters("ACGTacgtN", 1, 300_000)
    (tmp_path / "a.fa").write_text(fasta([chromosome], 80) + fasta([chromosome], 10**6))
    succeeds("prepare", input_file=tmp_path / "a.fa", output_dir=tmp_path / "run", **flags)
    store, tokenizer = open_store(tmp_path / "run/data"), read_tokenizer(tmp_path / "run/vocab")
    assert tokenizer.decode([*store.train.tokens, *store.heldout.tokens]) == chromosome.lower()
    assert store.record["corpus"]["dropped"] == {"duplicate documents": 1}


def test_dna_is_trained_by_letters_and_has_the_same_ids_in_transformers(tmp_path):
    from transformers import AutoTokenizer

    (path := tmp_path / "a.csv").write_text("sequence,label\n" + "".join(f"{x},1\n" for x in READS))
    run = tmp_path / "run"
    assert "The text is DNA" in succeeds("prepare", input_file=path, output_dir=run).err
    path.unlink()  # so only the store can tell `train` what the text is
    config = tomllib.loads(succeeds("train", "--dry_run", output_dir=run).out)
    assert (config["examples"]["objective"], config["vocab"]["vocab_type"]) == ("mlm", "char")
    assert (config["model"]["hidden_size"], config["model"]["num_attention_heads"]) == (128, 4)
    larger = plan_pretraining(Run(run), {"vocab_size": 400}, reads_text=False).config.vocab
    assert (larger.vocab_type, larger.do_lower_case) == ("unigram", True)

    tokenizer = read_tokenizer(run / "vocab")
    batch = Batches(open_store(run / "data").train, tokenizer, examples(objective="mlm"), 1)
    shown = {tokenizer.tokens[i] for i in batch.rows(0, 50).token_ids.flat}
    assert shown - {"<pad>"} == {*"acgt", "[CLS]", "[SEP]", "[MASK]"}
    write_tokenizer(tmp_path, tokenizer, 128)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.tokenize("GAtt[MASK]A") == ["g", "a", "t", "t", "[MASK]", "a"]
    texts = [READS[0], " acGT\n", "ACXé GT", "AC [MASK] GT", "<s>"]
    ours = [x.tolist() for x in tokenizer.encode_texts(texts).rows()]
    assert theirs(texts, add_special_tokens=False)["input_ids"] == ours


@pytest.mark.parametrize("is_fasta", [False, True])
def test_another_layout_is_advised_only_where_it_would_apply(tmp_path, is_fasta):
    (tmp_path / "reads").write_text(fasta(READS) if is_fasta else "\n".join(READS))
    said = succeeds("vocab", input_file=tmp_path / "reads", output_dir=tmp_path / "run").err
    assert "The text is DNA" in said
    assert ("--line_layout=paragraph" in said) != is_fasta


def test_prose_keeps_its_spaces_in_a_vocabulary_of_characters(tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH, "utf-8")
    succeeds("vocab", input_file=tmp_path / "a.txt", output_dir=tmp_path / "run", vocab_type="char")
    tokenizer = read_tokenizer(tmp_path / "run/vocab")
    theirs = tokenizers.Tokenizer.from_str(tokenizer.exported_spec()).encode("The sea")
    assert theirs.tokens[1:-1] == list("▁The▁sea")
    assert theirs.ids[1:-1] == tokenizer.encode_texts(["The sea"]).ids.tolist()
