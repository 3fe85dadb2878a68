"""`edgecdl.toml`: every setting, its default and its limits."""

import difflib
from pathlib import Path
from typing import Any, Literal

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from tomlkit.exceptions import TOMLKitError

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.system import web
from edgecdl_runtime.system.urls import url_fault

DEFAULT_TEACHER, NO_TEACHER, TEACHER_SUFFIX = "timm/ViT-B-16-SigLIP", "none", ".safetensors"
_SECRET = ("monitoring.webhook", "monitoring.command")  # no error shows their values


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Training(Section):
    precision: Literal["auto", "fp32"] = Field(
        "auto", description="auto: mixed precision where the hardware is faster with it"
    )
    optimiser: Literal["adamw", "sgd"] = Field("adamw", description="adamw, or sgd with momentum")
    weight_decay: float = Field(5e-4, ge=0, description="of every trained weight")
    relative_rates: bool = Field(True, description="scale backbone rates to its weights' size")
    min_crop: float = Field(
        0.6, gt=0, le=1, description="least area of a crop, in duct and ldaucid"
    )
    flip: bool = Field(False, description="mirror at random; wrong for text, digits and arrows")
    styles: float = Field(1.0, ge=0, le=1, description="scales the share of images restyled")
    patch_dropout: float = Field(0.4, ge=0, le=0.9, description="patches hidden in strong views")
    retraining: float = Field(0.5, ge=0, le=1, description="share of the retrained head kept")


class Learn(Section):
    method: str = Field("duct+", description="method of a labelled round")
    epochs: int = Field(15, ge=1, description="passes over the round's images")
    batch_size: int = Field(32, ge=2, description="images per step")
    rate: float = Field(1e-4, gt=0, description="peak learning rate of the backbone")
    head_rate: float = Field(2e-3, gt=0, description="peak learning rate of the head")


class Adapt(Section):
    method: str = Field("ldaucid+", description="method of an unlabelled round")
    epochs: int = Field(7, ge=1, description="passes over the round's images")
    batch_size: int = Field(64, ge=2, description="stream images per step; ldaucid+ halves it")
    rate: float = Field(3.5e-5, gt=0, description="peak learning rate of the backbone")
    head_rate: float = Field(2e-4, gt=0, description="peak learning rate of the head")


class Duct(Section):
    merge: float = Field(0.5, ge=0, le=1, description="α_φ: share of a task vector that is merged")
    similarity: bool = Field(True, description="weight each task vector by its similarity")
    head_epochs: int = Field(15, ge=0, description="passes that retrain the new head block")
    head_rate: float = Field(1e-2, gt=0, description="peak learning rate of that retraining")
    transport: float = Field(0.5, ge=0, le=1, description="α_W: share of old rows transported")
    entropy: float = Field(0.05, gt=0, description="Sinkhorn regularisation, for costs up to 1")


class Ldaucid(Section):
    confidence: float = Field(0.9, ge=0, lt=1, description="τ: least confidence of a GMM draw")
    alignment: float = Field(1.0, ge=0, description="λ: weight of the Wasserstein terms")
    projections: int = Field(128, ge=1, description="slices of the Wasserstein distance")


class DuctPlus(Section):
    merge: float = Field(0.85, ge=0, le=1, description="α_φ: share of the task vector merged")
    later_styles: float = Field(0.3, ge=0, le=1, description="scales styles after the first round")


class LdaucidPlus(Section):
    rate_boost: float = Field(3.0, gt=0, description="multiplies adapt.rate")
    neighbours: int = Field(10, ge=1, description="of each image, in the graph")
    balance: float = Field(0.3, ge=0, le=1, description="0: any class mix; 1: equal classes")
    styles: float = Field(0.3, ge=0, le=1, description="scales the share of images restyled")


class Teacher(Section):
    model: str = Field(
        DEFAULT_TEACHER, min_length=1, description="or its file, a timm model's name, or none"
    )
    examples: int = Field(48, ge=1, description="most labelled images of a class in a domain")


class Gate(Section):
    enabled: bool = Field(True, description="false makes every candidate current")
    adapt_risk: float = Field(0.01, gt=0, lt=1, description="p below which a guard loss is real")
    learn_risk: float = Field(0.005, gt=0, lt=1, description="the same, for a labelled round")
    min_images: int = Field(32, ge=1, description="fewest different images in a stream")
    max_doubt: float = Field(0.4, ge=0, le=1, description="share of a stream, or it needs labels")


class Memory(Section):
    library_images: int = Field(200_000, ge=0, description="most images kept, over all domains")
    replay_per_class: int = Field(100_000, ge=0, description="most kept of a class in a domain")
    replay_images: int = Field(2000, ge=1, description="drawn from the library for each round")
    guard_share: float = Field(0.15, ge=0, le=0.5, description="share of labelled images held out")
    guard_per_class: int = Field(30, ge=0, description="most guard images per class and domain")
    held_back_share: float = Field(0.1, ge=0, le=0.5, description="share of a stream held back")
    held_back_images: int = Field(200, ge=0, description="most held-back images per domain")
    versions: int = Field(10, ge=1, description="newest versions that keep their weights")


class Cycle(Section):
    min_images: int = Field(64, ge=1, description="fewest distinct images that are worth a round")
    max_images: int = Field(2000, ge=1, description="most in a round")
    device_share: float = Field(2.0, ge=1, description="most from a device, times the median's")
    inbox_images: int = Field(50_000, ge=1, description="most samples kept, over all devices")
    refusals: int = Field(2, ge=1, description="in a row, after which labelling is suggested")


class Publish(Section):
    precision: Precision = Field("fp32", description="fp32, fp16 or int8")
    target: Literal["auto", Target] = Field("auto", description="cpu, tensorrt; auto as in export")
    first: list[str] = Field([], description="devices that try a cycle's release before the rest")
    bundles: int = Field(3, ge=1, description="newest that are kept, beside any still in use")


class Monitoring(Section):
    webhook: str = Field("", repr=False, description="an http(s) URL that alerts are posted to")
    command: list[str] = Field(
        [], repr=False, description="a program and its arguments; it reads the alerts"
    )
    patience_hours: float = Field(
        48.0, ge=0, description="of a silence or a trial, before an alert"
    )
    metrics_file: str = Field("", description="where each cycle writes Prometheus metrics")

    @field_validator("webhook")
    @classmethod
    def _is_a_webhook(cls, url: str) -> str:
        if url and (fault := url_fault(url, web.SCHEMES)):
            raise ValueError(fault)
        return url


class Config(Section):
    exchange: str = Field(
        "exchange", min_length=1, description="folder or URL where bundles and packs are left"
    )
    training: Training = Training()
    learn: Learn = Learn()
    adapt: Adapt = Adapt()
    duct: Duct = Duct()
    ldaucid: Ldaucid = Ldaucid()
    duct_plus: DuctPlus = DuctPlus()
    ldaucid_plus: LdaucidPlus = LdaucidPlus()
    teacher: Teacher = Teacher()
    gate: Gate = Gate()
    memory: Memory = Memory()
    cycle: Cycle = Cycle()
    publish: Publish = Publish()
    monitoring: Monitoring = Monitoring()

    @classmethod
    def read(cls, path: Path) -> "Config":
        return _validate(read_toml(path).unwrap(), f"{path}: ")

    def override(self, **sections: dict[str, Any]) -> "Config":
        """Return a copy with the given keys replaced; None leaves a key as it is."""
        values = self.model_dump(exclude_unset=True)
        for name, changes in sections.items():
            given = {key: value for key, value in changes.items() if value is not None}
            values[name] = values.get(name, {}) | given
        return _validate(values, "")

    def to_toml(self) -> str:
        """Return the settings that were chosen, with the other keys' defaults as comments."""
        document = tomlkit.document()
        _describe(self, document)
        return document.as_string()


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    except (TOMLKitError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML ({error}); correct it") from None


def default_line(section: Section, key: str) -> str:
    """Return the line that would set a key to its default."""
    field = type(section).model_fields[key]
    return f"{key} = {tomlkit.item(field.default).as_string()} # {field.description}"


def _describe(section: Section, table: Any) -> None:
    for key, field in type(section).model_fields.items():
        value = getattr(section, key)
        if isinstance(value, Section):
            table[key] = tomlkit.table()
            _describe(value, table[key])
        elif key in section.model_fields_set:
            table[key] = tomlkit.item(value).comment(str(field.description))
        else:
            table.add(tomlkit.comment(default_line(section, key)))


def _validate(values: dict[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        value = "wrong" if key.startswith(_SECRET) else repr(problem["input"])
        cause = problem["msg"].removeprefix("Value error, ")
        cause = cause[0].lower() + cause[1:]
        raise InputError(f"{origin}{key} is {value}; {cause}")
    known = list(Config.model_fields)
    for name, section in Config():
        if isinstance(section, Section):
            known += [f"{name}.{field}" for field in type(section).model_fields]
    close = difflib.get_close_matches(key, known, n=1)
    remedy = f"did you mean {close[0]}?" if close else "remove it"
    raise InputError(f"{origin}unknown key {key}; {remedy}")
