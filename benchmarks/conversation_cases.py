"""Tools, with requests that need one and messages that need none. Model-written and -labelled."""

from dataclasses import dataclass

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


@dataclass(frozen=True)
class Desk:
    tools: list
    requests: list
    talk: list


def _tool(tool_name, description, /, **parameters):
    properties = {name: {"type": _TYPES[kind]} for name, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": tool_name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def _desk(tools, requests, talk):
    return Desk(
        tools, *([line.strip() for line in t.strip().split("\n")] for t in (requests, talk))
    )


OFFICE = _desk(
    [
        _tool("get_weather", "Get the current weather in a city.", city=str),
        _tool("send_email", "Send an email.", to=str, subject=str),
        _tool("book_room", "Book a meeting room.", room=str, day=str, people=int),
        _tool("convert_money", "Convert between currencies.", amount=float, source=str, target=str),
        _tool("find_file", "Find a file by its name.", name=str),
        _tool("set_timer", "Start a timer.", minutes=int, label=str),
    ],
    """
    What is the weather in Valparaiso?
    Email maria.lopez@example.com with the subject "Budget for March".
    Book the room Aurora on Friday for 12 people.
    Convert 250 EUR to JPY.
    Find the file annual_report_2025.pdf.
    Set a timer for 25 minutes with the label laundry.
    Is it raining in Kuala Lumpur?
    Book Fjord for 4 people on Monday.
    Do I need an umbrella in Bergen today?
    How many dollars is 80 pounds?
    Where did I put notes.txt?
    Remind me in ten minutes to take the bread out.
    Write to sam@example.org and say that I am running late.
    We are six and need the Atrium tomorrow.
    weather paris
    I can't find the onboarding checklist, could you look for it?
    Time my tea for 3 minutes.
    What's 1200 Swiss francs in euros?
    Hi! Could you tell me how warm it is in Cairo?
    Let hr@example.com know about my holiday.
    """,
    """
    Hello there.
    Good evening!
    Thanks a lot, that was useful.
    How are you doing?
    Who am I talking to?
    See you tomorrow.
    What is the capital of Australia?
    Who painted the Mona Lisa?
    How many legs does a spider have?
    Tell me a joke.
    What is 12 times 12?
    Why is the sky blue?
    What causes thunderstorms?
    What does "cc" mean in an email?
    Any tips for running a good meeting?
    Why do exchange rates change?
    What is a PDF?
    Who invented the egg timer?
    What is the difference between weather and climate?
    How should I sign off a formal email?
    """,
)

LIBRARY = _desk(
    [
        _tool("search_catalogue", "Search the library's books by title.", title=str),
        _tool("renew_loan", "Renew a loan.", loan_id=str),
        _tool("get_fines", "Get the fines that a member owes.", card_number=int),
        _tool("reserve_book", "Reserve a book for a member.", title=str, card_number=int),
        _tool("opening_hours", "Get today's opening hours."),
    ],
    """
    Do you have Moby Dick?
    Please renew loan L-2291.
    How much do I owe? My card is 55012.
    Reserve Dune for card 10442.
    When do you close today?
    Look up The Hobbit.
    I need more time with loan 7781.
    Any fines on card 90210?
    Are you open now?
    Hold a copy of Emma for me, card number 31337.
    Is Silent Spring in the catalogue?
    Good morning, could you extend L-0042 for me?
    """,
    """
    Hey.
    Nice to meet you!
    Thank you so much.
    Never mind.
    What is the tallest mountain on Earth?
    Translate "good night" into Spanish.
    When did the Second World War end?
    Write two lines about autumn.
    What does it mean to renew a loan?
    Why do libraries charge fines?
    What is an ISBN?
    How can I get into the habit of reading?
    """,
)

HANDBOOK = _desk(
    [_tool("search_handbook", "Search the company's staff handbook.", query=str)],
    """
    How many days of holiday do I get?
    What is our policy on working from home?
    Can I claim a taxi as an expense?
    Who approves overtime here?
    When is payday?
    What does the handbook say about sick leave?
    Is there a dress code?
    How long is parental leave at this company?
    """,
    """
    Hi, there!
    Great, thank you.
    What is the square root of 81?
    Who was the first person on the Moon?
    """,
)

SUPPORT = _desk(
    [
        _tool("find_customer", "Find a customer by email address.", email=str),
        _tool("get_order", "Get the status of an order.", order_id=str),
        _tool("start_refund", "Begin a refund for an order.", order_id=str, reason=str),
        _tool("change_address", "Change where an order is sent.", order_id=str, address=str),
        _tool("open_ticket", "Open a ticket for the support team.", subject=str),
    ],
    """
    Find the customer ann@example.com.
    Look up the account of li.wei@example.org.
    Do we have a customer with the email omar@example.net?
    Pull up j.smith@example.com, please.
    Who is the customer behind kate99@example.com?
    I need the record for pedro@example.org.
    Search for the customer nina.k@example.com.
    My email is tom@example.net. Can you find my account?
    Where is order A-1001?
    What is the status of order 55231?
    Has order B-77 shipped yet?
    Check on order 90817 for me.
    I ordered last week, number C-4410. Any news?
    Track order 31200.
    Is order D-9 on its way?
    Hello, I would like an update on order 68844.
    Refund order A-1001, the mug arrived broken.
    I want my money back for order 55231 because it is the wrong size.
    Please start a refund on B-77. It never arrived.
    Order 90817 was damaged. Refund it.
    Give a refund for order C-4410, since I was charged twice.
    The lamp in order 31200 does not work, so I would like a refund.
    Refund D-9: wrong colour.
    Can you refund order 68844? I changed my mind.
    Send order A-1001 to 12 Elm Street, Leeds instead.
    Change the address of order 55231 to 4 Rue Verte, Lyon.
    I have moved. Order B-77 should go to 88 Harbour Road, Cork.
    Redirect order 90817 to 5 King Street, Perth.
    Update the delivery address on C-4410 to 301 Pine Avenue, Denver.
    Please ship order 31200 to 9 Mill Lane, York.
    New address for order D-9: 17 Lake View, Geneva.
    Can order 68844 be delivered to 2 Station Square, Ghent?
    Open a ticket about the checkout page crashing.
    Create a support ticket: I cannot reset my password.
    Please file a ticket, my discount code is rejected.
    Raise a ticket with the subject "Missing invoice".
    The app logs me out every minute. Report that to the support team.
    Log a ticket saying that the tracking link is broken.
    I need a ticket opened for a double charge on my card.
    Make a ticket about the newsletter arriving twice.
    """,
    """
    Hi!
    Hello, how is your day?
    Good morning.
    Thanks!
    That's all, goodbye.
    You have been very helpful.
    What is your name?
    Are you a robot?
    Sorry, I was away for a minute.
    Okay.
    Have a nice weekend!
    What can you help me with?
    Happy new year!
    What is the capital of Canada?
    Who wrote Hamlet?
    How many days are there in a leap year?
    What is the boiling point of water?
    Name three planets.
    What is 15 plus 27?
    Which language is spoken in Brazil?
    How do bees make honey?
    Give me a word that rhymes with cat.
    What is the largest ocean?
    Explain gravity in one sentence.
    How do you say "thank you" in French?
    Recommend a board game for two.
    What does 'refund' mean?
    What is the difference between a refund and an exchange?
    What is a support ticket?
    Why do shops give orders a number?
    What makes customer service good?
    What does "out for delivery" mean?
    How is a billing address different from a shipping address?
    Why do refunds usually take a few days?
    What is a postcode for?
    What does the word "customer" come from?
    How do I write a polite complaint?
    What is a chargeback?
    Why do parcels get delayed in December?
    What are the parts of an email address?
    """,
)

DESKS = {"tune": [OFFICE, LIBRARY, HANDBOOK], "report": [SUPPORT]}
