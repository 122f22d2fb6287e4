"""Short texts with the record that each holds, put together from model-written phrases."""

import random
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field


class Booking(BaseModel):
    """A hotel booking."""

    guest: str
    city: str
    nights: int
    room: Literal["single", "double", "suite"]
    breakfast: bool = Field(description="Whether breakfast is included")


class Vacancy(BaseModel):
    """A job advertisement."""

    company: str
    role: str
    salary: int
    remote: bool
    years_of_experience: int


class Order(BaseModel):
    """A customer's order."""

    customer: str
    product: str
    quantity: int
    unit_price: float
    city: str
    express: bool


class Flat(BaseModel):
    """A flat to let."""

    street: str
    bedrooms: int
    rent: int = Field(description="For one month")
    furnished: bool
    heating: Literal["gas", "electric", "district"]


class Expense(BaseModel):
    """An expense claim."""

    employee: str
    amount: float
    currency: Literal["EUR", "USD", "GBP"]
    category: Literal["travel", "meals", "equipment"]
    has_receipt: bool


def _as_written(*values):
    return {str(value): value for value in values}


def _yes_or_no(yes, no):
    return dict.fromkeys(yes.split("|"), True) | dict.fromkeys(no.split("|"), False)


_PEOPLE = _as_written("Ana Costa", "Tom Berg", "Mei Lin", "Omar Haddad", "Eva Novak", "Raj Patel")
_CITIES = _as_written("Lisbon", "Oslo", "Denver", "Nairobi", "Osaka", "Graz", "Quito")
_COUNTS = _as_written(2, 3, 4, 5) | {"two": 2, "three": 3, "four": 4}
_PRICES = _as_written(4.5, 12.99, 38.25, 7.8, 149.95, 63.4)

_PHRASES = {
    Booking: {
        "guest": _PEOPLE,
        "city": _CITIES,
        "nights": _COUNTS,
        "room": {"single room": "single", "double room": "double", "suite": "suite"},
        "breakfast": _yes_or_no(
            "with breakfast|breakfast included", "room only|without breakfast|no meals"
        ),
    },
    Vacancy: {
        "company": _as_written("Norvik", "Bluefin Labs", "Terrano", "Kite Works"),
        "role": _as_written("data analyst", "nurse", "web developer", "translator"),
        "salary": {"48,000": 48000, "61000": 61000, "75,500": 75500},
        "remote": _yes_or_no("fully remote|done from home", "on site|based in our office"),
        "years_of_experience": _COUNTS,
    },
    Order: {
        "customer": _PEOPLE,
        "product": _as_written("green tea", "printer paper", "olive oil", "dog food", "soap"),
        "quantity": _COUNTS,
        "unit_price": _PRICES,
        "city": _CITIES,
        "express": _yes_or_no(
            "express shipping|express delivery", "standard shipping|regular delivery"
        ),
    },
    Flat: {
        "street": _as_written("Mill Lane", "Harbour Road", "Elm Street", "Park Avenue"),
        "bedrooms": _COUNTS,
        "rent": {"950": 950, "1,200": 1200, "1875": 1875, "640": 640},
        "furnished": _yes_or_no("furnished|with all furniture", "unfurnished|without furniture"),
        "heating": _as_written("gas", "electric", "district"),
    },
    Expense: {
        "employee": _PEOPLE,
        "amount": _PRICES,
        "currency": {"euros": "EUR", "US dollars": "USD", "pounds": "GBP"},
        "category": {"a train ticket": "travel", "lunch": "meals", "a keyboard": "equipment"},
        "has_receipt": _yes_or_no(
            "The receipt is attached|A receipt was handed in",
            "The receipt was lost|There is no receipt",
        ),
    },
}
_SENTENCES = {
    Booking: [
        "{guest} has booked a {room} in {city} for {nights} nights, {breakfast}.",
        "{city}, {nights} nights, {breakfast}: a {room} in the name of {guest}.",
    ],
    Vacancy: [
        "{company} seeks a {role} with {years_of_experience} years of experience. "
        "The job is {remote} and pays {salary} a year.",
        "For {salary} a year, join {company} as a {role}. The work is {remote}, "
        "and you need {years_of_experience} years in the field.",
    ],
    Order: [
        "{customer} ordered {quantity} boxes of {product} at ${unit_price} each, "
        "to {city} with {express}.",
        "Please send {product} to {customer} in {city} by {express}: "
        "{quantity} packs, ${unit_price} a pack.",
    ],
    Flat: [
        "To let on {street}: {bedrooms} bedrooms, {furnished}, {heating} heating, {rent} a month.",
        "For {rent} a month you get a flat with {heating} heating and {bedrooms} bedrooms. "
        "It is on {street} and comes {furnished}.",
    ],
    Expense: [
        "{employee} spent {amount} {currency} on {category}. {has_receipt}.",
        "Claim for {category}, {amount} {currency}, from {employee}. {has_receipt}.",
    ],
}
SCHEMAS = {"tune": [Booking, Vacancy], "report": [Order, Flat, Expense]}


@dataclass(frozen=True)
class Record:
    text: str
    expected: BaseModel


def records_of(schema, count):
    draw, phrases = random.Random(schema.__name__), _PHRASES[schema]
    for _ in range(count):
        chosen = {name: draw.choice(list(options)) for name, options in phrases.items()}
        values = {name: phrases[name][phrase] for name, phrase in chosen.items()}
        yield Record(draw.choice(_SENTENCES[schema]).format(**chosen), schema(**values))


def wrong_fields(record, found):
    """Case does not count."""
    given = dict(found) if found else {}
    return [
        name
        for name, value in record.expected
        if str(given.get(name)).lower() != str(value).lower()
    ]
