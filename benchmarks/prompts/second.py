"""The second prompt set: terser, more technical, and in several languages. Never tune on it."""

from benchmarks.prompts import PromptSet, object_schema, tool

_PROSE = """\
Repeat the Spanish text below word for word, in Spanish, changing only "lunes" to "martes".

El mercado abre el lunes a las ocho y cierra cuando se acaba el pescado. Los vecinos llegan \
temprano con sus bolsas, hablan del tiempo y compran pan para toda la semana. Si llueve, los \
puestos se trasladan al patio de la escuela. El próximo lunes habrá también música en la plaza."""

_CODE = """\
Here is some JavaScript. Repeat all of it, with `res` changed to `reply`.

```js
async function loadOrders(userId, retries = 3) {
  const res = await fetch(`/api/users/${userId}/orders`);
  if (res.status === 503 && retries > 0) {
    await sleep(250);
    return loadOrders(userId, retries - 1);
  }
  if (!res.ok) throw new Error(res.statusText);
  const { orders } = await res.json();
  return orders.filter((order) => !order.cancelled);
}
```"""

_TABLE = """\
Repeat the whole table below, with "down" changed to "offline".

| host | zone | state | disk |
|---|---|---|---|
| web-1 | east | up | 41% |
| web-2 | east | down | 67% |
| web-3 | west | up | 38% |
| db-1 | west | up | 82% |
| db-2 | east | down | 79% |
| cache-1 | west | up | 12% |"""

PROMPTS = PromptSet(
    story="need a thorough, step-by-step guide to moving a small company's email to a new provider",
    topics=(
        *("DNS caching", "compound interest", "la fotosíntesis", "git rebase", "sleep debt"),
        *("die Inflation", "heat pumps", "SQL joins", "le télétravail", "index funds"),
        *("load balancers", "crop rotation", "人工智能", "rent control", "unit tests", "jet lag"),
    ),
    long_question="{topic} - how does it work, and what do people get wrong? long answer pls",
    short_question="quick q: why care about {topic}?",
    roles=("helpdesk bot", "study coach", "newsroom checker", "radio host"),
    introduction="# Role\nAct as our {role}. Follow the policy.\n# Policy",
    rule="- [P{number}] {topic}: at most {count} sentences; never confuse with {other}.",
    extraction="Turn each order note into a JSON record. Notes come in any language.",
    schema={
        "title": "Order",
        **object_schema(
            customer="string",
            product="string",
            quantity="integer",
            unit_price="number",
            currency={"type": "string", "enum": ["EUR", "USD", "GBP"]},
            express="boolean",
        ),
    },
    records=(
        "fwd: Priya Raman wants 3x walnut desk lamp @ $42.50 each, rush it!!",
        "Frau Jutta Köhler bestellt 12 Kaffeetassen zu je 6,90 Euro, normaler Versand.",
        "Commande de Luc Marchand : 2 sacs à dos, 59 euros pièce, livraison express.",
    ),
    rewrites=(_PROSE, _CODE, _TABLE),
    agent="On-call helper for the platform team. Be brief.",
    tools=(
        tool(
            "scaleService",
            "Change how many replicas of a service run.",
            service={"type": "string", "description": "The service's name"},
            replicas="integer",
        ),
        tool(
            "searchLogs",
            "Search a service's recent logs.",
            service="string",
            query={"type": "string", "description": "Text to look for"},
        ),
        tool(
            "openIncident",
            "Open an incident.",
            title="string",
            severity={"type": "string", "enum": ["low", "medium", "high"]},
        ),
        tool("rollBack", "Return a service to an earlier version.", service="string", to="string"),
        tool("setFlag", "Switch a feature flag on or off.", flag="string", enabled="boolean"),
        tool(
            "pagePeople",
            "Page colleagues with a message.",
            names={"type": "array", "items": {"type": "string"}},
            message="string",
        ),
    ),
    opening_request="scale mailer to 2",
    requests=(
        "checkout is melting, bump it to 14 replicas",
        "any 'connection reset' in the auth-gateway logs?",
        "Bitte setze billing-api auf Version 2.31.4 zurück.",
        "kill the new_search_ranking flag",
        "Abre un incidente de gravedad alta: los pagos con tarjeta fallan.",
        "wake up Dmitri and Aiko, tell them the primary db is out of disk",
        "把 image-resizer 扩容到 6 个副本",
        "Cherche « timeout » dans les journaux de inventory.",
    ),
)
