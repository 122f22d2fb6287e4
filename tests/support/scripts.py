"""A sentence in each of many writing systems, for comparing tokenizers."""
# ruff: noqa: RUF001

SCRIPTS = {
    "Korean": "오늘 서울의 날씨는 맑고 따뜻합니다.",
    "Vietnamese": "Hôm nay thời tiết ở Đà Nẵng rất đẹp.",
    "Japanese": "がっこうでパンとゼリーを食べました。",
    "Chinese": "北京今天天气怎么样？",
    "Hindi": "आज दिल्ली में मौसम बहुत अच्छा है।",
    "Bengali": "আজ ঢাকার আবহাওয়া খুব ভালো।",
    "Tamil": "இன்று சென்னையில் வானிலை நன்றாக உள்ளது.",
    "Arabic": "الطَّقْسُ جميل في القاهرة، أليس كذلك؟",
    "Hebrew": "שָׁלוֹם, מה מזג האוויר היום?",
    "Thai": "วันนี้อากาศที่กรุงเทพดีมาก",
    "Greek": "Ο ΚΑΙΡΟΣ στην Αθήνα είναι ωραίος.",
    "Russian": "Сегодня в Москве тёплый майский день.",
    "Turkish": "İstanbul'da hava ILIK ve güneşli.",
    "accents": "Jörg aß crème brûlée in Århus, at a cafe\u0301.",
    "emoji": "I ❤️ foxes 🦊 and 👨‍👩‍👧 in 🇳🇴, 1️⃣ ≠ 2",
    "spaces and forms": "so\u00adft\u00a0ﬁsh\u200b\u3000ＡＢＣ ½\x0bx\x85y ▁z",
    "a long word": "ab" * 60,
}
