"""Messages to a shop, model-labelled: (text, team, is angry, how urgent from 0 to 2).

Even rows are for tuning the prompt, and odd rows for reporting.
"""

from langchain_core.decisions import Choice, Noul, Score

TEAMS = {
    "billing": "Charges, invoices and refunds",
    "shipping": "Deliveries and parcels",
    "account_access": "Signing in and passwords",
    "product_defect": "An item that is broken or faulty",
}
QUESTIONS = {
    "team": Choice(instructions="Which team should handle this message?", criteria=TEAMS),
    "angry": Noul(instructions="Is the writer angry?"),
    "urgency": Score(
        instructions="How urgent is this message?",
        criteria=["It can wait", "It should be handled within days", "It needs help right now"],
    ),
}
_ROWS = """
b 0 0 Could you send me a copy of last March's invoice whenever you get a chance?
b 0 0 No hurry, but I'd like my company name to appear on future receipts.
b 1 2 You charged my card THREE times and now my rent will bounce. Fix this immediately!
b 1 2 This is theft! Take that 400 dollar charge off my card today or I call the bank.
b 0 1 I returned the jacket on Monday. Could the refund reach me by the end of the week?
b 0 1 My bill seems to be five euros too high. Please have a look in the next few days.
b 1 1 I am sick of waiting for my refund. I expect it by Friday, you useless people.
b 1 1 Another hidden fee?! Disgraceful. You have until next week to pay it back.
b 0 2 Sorry to bother you, my payment must go through in the next hour and it keeps failing.
b 0 2 Hello, could you please stop the transfer right away? It leaves my bank in ten minutes.
b 1 0 Your prices are a rip-off and I hate this subscription fee. Don't bother rushing a reply.
b 1 0 Whenever you clowns feel like it, explain why last year's invoice had that stupid surcharge.
b 0 0 Just curious, do you plan to accept payment by bank transfer some day?
b 0 0 Thanks for the discount! At some point I'd love to know how the tax was worked out.
b 1 2 Outrageous. You emptied my bank account. I want my money back NOW.
b 1 2 Stop billing me this instant! I cancelled, and I am furious.
b 0 1 Hi, our accountant needs the corrected invoice by Thursday. Thank you!
b 0 1 Good morning, the coupon was not deducted from my total. Could you sort it out this week?
s 0 0 For some future order, do you deliver to Iceland?
s 0 0 I was wondering which courier you normally use. Answer when convenient.
s 1 2 WHERE IS MY PARCEL? The wedding is in two hours and you have ruined everything!
s 1 2 Your idiot driver is about to leave my package in the rain. Call him right now!
s 0 1 The tracking page has not changed since Tuesday. Could you check in the next day or two?
s 0 1 I move house on Saturday, so please update the delivery address before then.
s 1 1 Two weeks late! Pathetic. Get my order to my door by Monday.
s 1 1 I'm fed up with your lies about the delivery date. It had better come this week.
s 0 2 Please help, the courier is at the wrong gate at this moment and the box holds my insulin.
s 0 2 Hi, the van leaves in five minutes. Could you kindly add my flat number to the label?
s 1 0 Your courier was appallingly rude last month. Nothing to do now, I just want it on record.
s 1 0 I can't stand how you stuff parcels behind my bins. Change it one day, if you can be bothered.
s 0 0 The parcel came early, thank you. Some time, tell me if I can pick a collection point.
s 0 0 Not important, but can orders be shipped together to save packaging?
s 1 2 Unacceptable! I have waited at the door all day. Deliver it within the hour!
s 1 2 You sent my passport to the wrong city and I fly tonight. How dare you! Act at once.
s 0 1 One of my two boxes has arrived. Will the other be here by Wednesday?
s 0 1 I missed the postman today. May I arrange a new delivery for later this week?
a 0 0 One of these days I'd like to change my password. Where is that setting?
a 0 0 Is two-step sign-in available? Only asking out of interest.
a 1 2 Somebody is in my account RIGHT NOW and your garbage security let them in. Lock it!
a 1 2 I'm locked out and my presentation starts in minutes. This is infuriating. Let me in!
a 0 1 The password reset email never came. I will need to sign in by the weekend.
a 0 1 I have a new phone and can't get the login code. Could you help in the next few days?
a 1 1 Your login page is a joke. I am livid. Make my password work by Friday.
a 1 1 Third time you've locked me out, you incompetents. Sort it out this week.
a 0 2 Excuse me, my exam begins in ten minutes and I cannot log in. Please help quickly.
a 0 2 Hello, I think my password was just stolen. Would you please block sign-ins immediately?
a 1 0 I loathe your ridiculous password rules. No rush, since you never listen anyway.
a 1 0 What moron designed that sign-in puzzle? It drives me mad. Get to it whenever.
a 0 0 When you have a spare moment, how can I switch the email that I log in with?
a 0 0 I may want a different username eventually. Is that possible?
a 1 2 Unlock my account this second! I am losing customers and I'm absolutely raging.
a 1 2 Damn it, the login is rejecting me again and the auction ends in five minutes!
a 0 1 My colleague starts on Monday and her sign-in link has expired. Could you resend it?
a 0 1 I forgot my security answer. It would be nice to get back in by Thursday.
d 0 0 There is a tiny scratch under the lamp's base. It doesn't matter much, just so you know.
d 0 0 One button on the remote sticks a little. I rarely use it, so take your time.
d 1 2 Your piece of junk heater is throwing sparks! Tell me what to do NOW!
d 1 2 The washing machine you sold me is flooding my kitchen! Shame on you! Send someone at once!
d 0 1 The kettle stopped heating yesterday. Could I get a replacement this week?
d 0 1 The zip on my new tent is broken, and we go camping next weekend. Can you help?
d 1 1 The chair snapped after two days. What rubbish! I demand a new one by Friday.
d 1 1 I'm really mad. The screen came cracked AGAIN. Replace it within the week.
d 0 2 Hello, the battery is swelling and getting hot as I write. What should I do, please?
d 0 2 Sorry, but my freezer has just died with all our food in it. Could someone call right away?
d 1 0 The paint peeled off your trashy mug. I'm disgusted. Reply or don't, I'm in no hurry.
d 1 0 Those awful headphones broke ages ago and it still makes my blood boil. No need to rush.
d 0 0 The spare bulb in the box was dead. I won't need it for months, thanks.
d 0 0 A thread is loose on the cushion. Any tips, whenever you have time?
d 1 2 The brakes on this death trap just failed! I am furious! Call me immediately!
d 1 2 Your worthless oven won't turn on and twenty guests arrive in an hour. Do something!
d 0 1 The blender's lid has a crack and leaks. A new one in the next few days would be great.
d 0 1 The left speaker crackles. Could you look at it before my party on Saturday?
"""
_TEAM_OF = dict(zip("bsad", TEAMS, strict=True))
CASES = [
    (text, {"team": _TEAM_OF[team], "angry": angry == "1", "urgency": int(urgency)})
    for row in _ROWS.strip().splitlines()
    for team, angry, urgency, text in [row.split(" ", 3)]
]
TUNING, REPORTING = CASES[::2], CASES[1::2]
