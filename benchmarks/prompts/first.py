"""The first prompt set: plain English."""

from benchmarks.prompts import PromptSet, object_schema, tool

_PROSE = """\
Copy this text exactly, but write "ship" for "boat".

The ferry leaves the north pier at seven each morning, and calls at two islands before it \
reaches the mainland. Passengers with bicycles should board first, by the ramp at the stern. \
Tea and sandwiches are sold on the upper deck, where dogs are welcome if they are kept on a \
lead. In rough weather the captain may leave out the second island, and tickets for it are \
then refunded at the kiosk. The last boat back sails at half past six, except on Sundays, \
when it waits for the evening train."""

_CODE = """\
Copy this code exactly, but rename `total` to `amount`.

```python
def invoice(items, discount=0.0):
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"Bad quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    shipping = 0 if total > 50 else 4.95
    return {"net": round(total, 2), "shipping": shipping}
```"""

_LIST = """\
Copy this list exactly, but write "Stand" for "Gate".

Gate 1: the bus to Leeds leaves at 9 and stops at the market.
Gate 2: the bus to York leaves at 11 and stops at the college.
Gate 3: the bus to Hull leaves at 8 and stops at the market.
Gate 4: the bus to Derby leaves at 10 and stops at the hospital.
Gate 5: the bus to Bath leaves at 7 and stops at the college.
Gate 6: the bus to Dover leaves at 12 and stops at the station."""

PROMPTS = PromptSet(
    story="Write a long story about a lighthouse.",
    topics=(
        *("tides", "volcanoes", "honey bees", "glaciers", "jazz", "chess", "bread", "comets"),
        *("bridges", "deserts", "vaccines", "paper", "whales", "clocks", "rainbows", "salt"),
    ),
    long_question="Explain {topic} in detail.",
    short_question="Tell me about {topic}.",
    roles=("guide", "librarian", "harbour pilot", "gardener"),
    introduction="You are a {role}.",
    rule=(
        "Rule {number}: when a visitor asks the {role} about {topic}, give {count} facts and "
        "mention {other}."
    ),
    extraction="Extract the person's details as JSON.",
    schema={
        "title": "Person",
        **object_schema(
            name="string",
            age="integer",
            job="string",
            city="string",
            children="integer",
            has_car="boolean",
        ),
    },
    records=(
        "Ana Silva, 34, is a nurse in Porto. She has 2 children and owns a car.",
        "Tom Berg is a baker from Oslo. He is 51, has no children, and does not own a car.",
        "Mei Tanaka teaches in Osaka. At 28 she has 1 child, and she owns a car.",
    ),
    rewrites=(_PROSE, _CODE, _LIST),
    agent="You work at the front desk of a hotel.",
    tools=(
        tool("order_taxi", "Order a taxi.", destination="string", time="string"),
        tool("report_fault", "Report something broken.", room="integer", problem="string"),
        tool("extend_stay", "Add nights to a booking.", booking="string", nights="integer"),
        tool("get_bill", "Get the charges of a room.", room="integer"),
        tool("reserve_table", "Reserve a table for dinner.", guest="string", seats="integer"),
        tool("send_item", "Send an item to a room.", room="integer", item="string"),
    ),
    opening_request="What does room 12 owe?",
    requests=(
        "The shower in 304 has been dripping all night.",
        "Mrs Okafor needs to be driven to the central station, leaving at a quarter past six.",
        "Could we stay until Thursday, so two more nights? Our booking is HB-77120.",
        "There will be five of us for dinner, under Lindqvist.",
        "Room 118 has run out of towels.",
        "Before I check out of 27, how much have I run up?",
        "A cab to the airport for 14:30, please.",
        "We're in 512 and the television won't switch on.",
    ),
)
