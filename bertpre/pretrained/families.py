"""The families that bertpre takes, and the reading of their config.json."""

from pathlib import Path

from bertpre import storage
from bertpre.config import BertConfig
from bertpre.config.config import checked_model_fields
from bertpre.errors import UserError
from bertpre.pretrained.distilbert import DistilBert
from bertpre.pretrained.electra import Electra
from bertpre.pretrained.family import Family
from bertpre.pretrained.roberta import Roberta

FAMILIES = {
    family.model_type: family
    for family in [
        Family("bert", "BERT", "Bert"),
        Roberta("roberta", "RoBERTa", "Roberta"),
        Roberta("xlm-roberta", "XLM-RoBERTa", "XLMRoberta"),
        Roberta("camembert", "CamemBERT", "Camembert"),
        DistilBert("distilbert", "DistilBERT", "DistilBert"),
        Electra("electra", "ELECTRA", "Electra"),
    ]
}


def family_of(config: BertConfig) -> Family:
    if config.family not in FAMILIES:
        raise UserError(f"This bertpre does not know the family {config.family!r}. Upgrade it.")
    return FAMILIES[config.family]


def architectures(bert_class: str) -> set[str]:
    """The class of transformers that has this head, in every family."""
    return {family.architecture(bert_class) for family in FAMILIES.values()}


def read_model_config(path: Path, name: str) -> BertConfig:
    """From the config.json of the model that the user calls `name`."""
    stated = storage.read_json(path, "Restore it.")
    model_type = stated.get("model_type", "bert")  # Google's files have none
    if not (family := FAMILIES.get(str(model_type))):
        raise UserError(
            f"{name} has model_type={model_type!r}, a family that bertpre cannot run. "
            f"Use one of these: {', '.join(x.title for x in FAMILIES.values())}."
        )
    try:
        fields = family.read_config(stated)
        own = {"family": model_type, "embedding_size": int(fields["embedding_size"])}
        return BertConfig.of(checked_model_fields(fields, path, name) | own)
    except (TypeError, ValueError):
        raise UserError(
            f"{name}: its {path.name} lacks some of {family.title}'s sizes. Restore it."
        ) from None
